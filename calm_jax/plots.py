"""Figures, in one style."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from calm_jax.paths import Path
from calm_jax.storage import make_folder, write_atomically


@contextlib.contextmanager
def figure(path: Path, panels: int = 1, height: float = 3.4) -> Iterator[Any]:
    """Yields a row of axes, and then saves them as a PNG. Labels are never read as formulas."""
    import matplotlib.figure  # slow to import

    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        whole = matplotlib.figure.Figure(figsize=(4.5 * panels, height), layout="constrained")
        yield whole.subplots(1, panels, squeeze=False)[0]
        whole.savefig(image := io.BytesIO(), format="png", dpi=130)
    make_folder(path.parent)
    write_atomically(path, image.getvalue())
