"""A sweep's table and plot."""

import math
from collections.abc import Sequence

from calm_jax._store.plots import figure
from calm_jax._store.storage import write_csv
from calm_jax._util.paths import Path
from calm_jax._util.results import Result, result
from calm_jax._util.types import JsonObject

# Each figure's format in a terminal. The file has all digits.
_COLUMNS = {
    **dict.fromkeys(["brier_1", "brier_1_stderr", "brier_2", "brier_3", "brier_4"], ".3f"),
    "brier_lm": ".3f",
    "perplexity": ".2f",
    "reconstruction_accuracy": ".4f",
    "collapsed_dimensions": "d",
    "loss": ".3f",
    "train_flops": ".2e",
}
_PANELS = {
    "brier_1": "Brier-1, %",
    "brier_lm": "BrierLM",
    "perplexity": "Perplexity",
    "reconstruction_accuracy": "Reconstruction accuracy",
}


@result
class SweepResult(Result):
    """What `run_sweep` returns. A dry run has the FLOPs in place of the files.

    Each cell has its `labels`, its `status`, the `path` of its run, and the scores of `evaluate`.
    """

    cells: list[JsonObject]
    table: str | None = None
    plot: str | None = None
    scaling_plot: str | None = None
    train_flops: float | None = None
    teacher_flops: float | None = None


def _figures(row: JsonObject) -> JsonObject:
    scores = {f"brier_{n}": score for n, score in enumerate(row.get("brier", ()), 1)}
    flat = row | scores | {"brier_1_stderr": row.get("brier_stderr", [None])[0]}
    return {name: flat[name] for name in _COLUMNS if flat.get(name) is not None}


def table(rows: Sequence[JsonObject], rounded: bool) -> list[list[str]]:
    """A header, and then a line for each cell."""
    figures = [_figures(row) for row in rows]
    names = [name for name in _COLUMNS if any(name in found for found in figures)]
    formats = _COLUMNS if rounded else dict.fromkeys(_COLUMNS, "")
    lines = [[*rows[0]["labels"], *names, "status", "run"]]
    for row, found in zip(rows, figures, strict=True):
        cells = [format(found[n], formats[n]) if n in found else "" for n in names]
        lines.append([*row["labels"].values(), *cells, row["status"], Path(row["path"]).name])
    return lines


def write_report(rows: Sequence[JsonObject], out: Path) -> dict[str, str]:
    """Gives the paths of the files."""
    paths = {"table": out / "results.csv", "plot": out / "results.png"}
    write_csv(paths["table"], table(rows, rounded=False))
    _plot_by_cell(rows, paths["plot"])
    if {"config", "size"} & rows[0]["labels"].keys():
        paths["scaling_plot"] = out / "scaling.png"
        _plot_against_flops(rows, paths["scaling_plot"])
    return {name: str(path) for name, path in paths.items()}


def _plot_by_cell(rows: Sequence[JsonObject], path: Path) -> None:
    figures = [_figures(row) for row in rows]
    places = range(len(rows))
    names = [name for name in _PANELS if any(name in found for found in figures)] or ["brier_1"]
    with figure(path, len(names), height=min(1.4 + 0.3 * len(rows), 60)) as panels:
        for axes, name in zip(panels, names, strict=True):
            errors = _column(figures, f"{name}_stderr")
            axes.errorbar(_column(figures, name), places, xerr=errors, fmt="o", capsize=3)
            axes.set_yticks(places, [", ".join(row["labels"].values())[:40] for row in rows])
            axes.set(xlabel=_PANELS[name], ylim=(len(rows) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=5)
        panels[0].set_ylabel(", ".join(rows[0]["labels"]))


def _column(figures: list[JsonObject], name: str) -> list[float]:
    return [found.get(name, math.nan) for found in figures]


def _plot_against_flops(rows: Sequence[JsonObject], path: Path) -> None:
    """A line joins the cells that differ only along the axis `size`, if there is one."""
    lines: dict[str, list[JsonObject]] = {}
    for row in rows:
        others = (label for axis, label in row["labels"].items() if axis != "size")
        lines.setdefault(", ".join(others)[:40], []).append(_figures(row))
    scores = {"brier_2": "Brier-2, %", "brier_lm": "BrierLM"}
    with figure(path, len(scores)) as panels:
        for axes, (score, title) in zip(panels, scores.items(), strict=True):
            for label, points in lines.items():
                axes.plot(
                    _column(points, "train_flops"),
                    _column(points, score),
                    "o-",
                    label=label or "the model",
                )
            axes.set(xlabel="Training FLOPs", ylabel=title, xscale="log")
            axes.xaxis.set_major_formatter("{x:.0e}")  # the default is TeX, which is switched off
            axes.xaxis.set_minor_formatter(lambda x, _: f"{x:.0e}" if f"{x:.0e}"[0] == "3" else "")
        panels[0].legend(fontsize=8)
