"""Learning curves."""

import io
from collections.abc import Mapping

from matplotlib.figure import Figure

from calm_jax.paths import Path
from calm_jax.storage import write_atomically
from calm_jax.train.metrics import read_metrics


def plot_curves(runs: Mapping[str, Path], path: Path) -> None:
    """One panel of loss against tokens for each titled run."""
    figure = Figure(figsize=(4.5 * len(runs), 3.4), layout="constrained")
    panels = figure.subplots(1, len(runs), squeeze=False)[0]
    for axes, (title, run) in zip(panels, runs.items(), strict=True):
        rows = read_metrics(run)
        axes.plot([row["tokens"] / 1e6 for row in rows], [row["loss"] for row in rows], linewidth=1)
        axes.set(title=title, xlabel="Training tokens (millions)", ylabel="Loss per block")
        axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(path, image.getvalue())
