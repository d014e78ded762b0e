"""Figures, in one style."""

import base64
import contextlib
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from calm_jax._store.storage import is_ours, make_folder, require_ours, write_atomically
from calm_jax._util.paths import Path
from calm_jax.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes

_MARK = "calm-jax plot"


def check_plot(path: Path, overwrite: bool) -> None:
    """For a file that the user has named."""
    if path.suffix.lower() != ".png":
        raise InputError(f"`plot` writes a PNG, so end {path} in .png.")
    require_ours(path, _MARK, overwrite)


def may_plot(path: Path) -> bool:
    return is_ours(path, _MARK)


@contextlib.contextmanager
def _drawing(
    image: io.BytesIO, panels: int, height: float, rows: int = 1, width: float = 4.5
) -> Iterator["np.ndarray"]:
    """Labels are never read as formulas."""
    import matplotlib.figure  # slow to import

    with matplotlib.rc_context({"text.parse_math": False, "axes.grid": True, "grid.alpha": 0.3}):
        size = width * panels, height * rows
        whole = matplotlib.figure.Figure(figsize=size, layout="constrained")
        yield whole.subplots(rows, panels, squeeze=False).ravel()
        whole.savefig(image, format="png", dpi=130, metadata={"Software": _MARK})


@contextlib.contextmanager
def figure(
    path: Path, panels: int = 1, height: float = 3.4, rows: int = 1, width: float = 4.5
) -> Iterator["np.ndarray"]:
    """Yields the axes, row after row, and then saves them as a PNG. Sizes are per panel."""
    image = io.BytesIO()
    with _drawing(image, panels, height, rows, width) as axes:
        yield axes
    make_folder(path.parent)
    write_atomically(path, image.getvalue())


def embedded(draw: Callable[["Axes"], None], height: float = 3.4) -> str:
    """What `draw` puts on one pair of axes, as a `data:` address for a page that opens offline."""
    image = io.BytesIO()
    with _drawing(image, 1, height) as (axes,):
        draw(axes)
    return f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
