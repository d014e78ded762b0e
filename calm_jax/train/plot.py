"""Learning curves."""

from collections.abc import Mapping

from calm_jax.paths import Path
from calm_jax.plots import figure
from calm_jax.train.metrics import read_metrics


def plot_curves(runs: Mapping[str, Path], path: Path) -> None:
    """One panel of loss against tokens for each titled run."""
    with figure(path, len(runs)) as panels:
        for axes, (title, run) in zip(panels, runs.items(), strict=True):
            rows = read_metrics(run)
            tokens = [row["tokens"] / 1e6 for row in rows]
            axes.plot(tokens, [row["loss"] for row in rows], linewidth=1)
            axes.set(title=title, xlabel="Training tokens (millions)", ylabel="Loss per block")
