"""Learning curves."""

from collections.abc import Mapping

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.io.run import VALIDATION
from calm_jax.train.metrics import read_metrics

_SCORES = {"brier_2": "Brier-2, %", "brier_lm": "BrierLM"}


def plot_validation(
    run: Path, final: JsonObject, references: Mapping[str, JsonObject], path: Path
) -> None:
    """A run's validation scores and its `final` ones, with a line for each titled reference."""
    with figure(path, len(_SCORES)) as panels:
        for axes, (name, title) in zip(panels, _SCORES.items(), strict=True):
            rows = [row for row in read_metrics(run, VALIDATION) if name in row]
            steps = [row["step"] for row in rows]
            scores = [row[name] for row in rows]
            axes.plot(steps, scores, "o-", markersize=3, label="CALM, on the first windows")
            axes.plot(final["step"], final[name], "C0*", markersize=10, label="CALM, on all")
            for number, (label, last) in enumerate(references.items(), 1):
                axes.axhline(last[name], color=f"C{number}", linestyle="--", label=label)
            axes.set(xlabel="CALM's training steps", ylabel=title)
        panels[0].legend(fontsize=8)
