"""A sweep's table and plot."""

import math
from collections.abc import Sequence
from typing import Any

from calm_jax._store.plots import figure
from calm_jax._store.storage import write_csv
from calm_jax._util.paths import Path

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


def _figures(row: dict[str, Any]) -> dict[str, Any]:
    scores = {f"brier_{n}": score for n, score in enumerate(row.get("brier", ()), 1)}
    flat = row | scores | {"brier_1_stderr": row.get("brier_stderr", [None])[0]}
    return {name: flat[name] for name in _COLUMNS if flat.get(name) is not None}


def table(rows: Sequence[dict[str, Any]], rounded: bool) -> list[list[str]]:
    """A header, and then a line for each cell."""
    figures = [_figures(row) for row in rows]
    names = [name for name in _COLUMNS if any(name in found for found in figures)]
    lines = [[*rows[0]["labels"], *names, "status", "run"]]
    for row, found in zip(rows, figures, strict=True):
        cells = [format(found[n], _COLUMNS[n] * rounded) if n in found else "" for n in names]
        lines.append([*row["labels"].values(), *cells, row["status"], Path(row["path"]).name])
    return lines


def write_report(rows: Sequence[dict[str, Any]], out: Path) -> dict[str, str]:
    table_path, plot_path = out / "results.csv", out / "results.png"
    write_csv(table_path, table(rows, False))

    figures, places = [_figures(row) for row in rows], range(len(rows))
    names = [name for name in _PANELS if any(name in found for found in figures)] or ["brier_1"]
    with figure(plot_path, len(names), height=min(1.4 + 0.3 * len(rows), 60)) as panels:
        for axes, name in zip(panels, names, strict=True):
            values, errors = (
                [f.get(n, math.nan) for f in figures] for n in (name, f"{name}_stderr")
            )
            axes.errorbar(values, places, xerr=errors, fmt="o", capsize=3)
            axes.set_yticks(places, [", ".join(row["labels"].values())[:40] for row in rows])
            axes.set(xlabel=_PANELS[name], ylim=(len(rows) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=5)
        panels[0].set_ylabel(", ".join(rows[0]["labels"]))
    paths = {"table": str(table_path), "plot": str(plot_path)}
    if {"config", "size"} & rows[0]["labels"].keys():
        _plot_against_flops(rows, figures, scaling := out / "scaling.png")
        paths["scaling_plot"] = str(scaling)
    return paths


def _plot_against_flops(
    rows: Sequence[dict[str, Any]], figures: list[dict[str, Any]], path: Path
) -> None:
    """A line joins the cells that differ only along the axis `size`, if there is one."""
    lines: dict[str, list[dict[str, Any]]] = {}
    for row, found in zip(rows, figures, strict=True):
        others = (label for axis, label in row["labels"].items() if axis != "size")
        lines.setdefault(", ".join(others)[:40], []).append(found)
    scores = {"brier_2": "Brier-2, %", "brier_lm": "BrierLM"}
    with figure(path, len(scores)) as panels:
        for axes, (score, title) in zip(panels, scores.items(), strict=True):
            for label, points in lines.items():
                x, y = ([p.get(key, math.nan) for p in points] for key in ("train_flops", score))
                axes.plot(x, y, "o-", label=label or "the model")
            axes.set(xlabel="Training FLOPs", ylabel=title, xscale="log")
            axes.xaxis.set_major_formatter("{x:.0e}")  # the default is TeX, which is switched off
            axes.xaxis.set_minor_formatter(lambda x, _: f"{x:.0e}" * f"{x:.0e}".startswith("3"))
        panels[0].legend(fontsize=8)
