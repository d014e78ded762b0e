"""Latency and throughput against each setting that a benchmark of generation varied."""

from collections.abc import Sequence

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path
from calm_jax._util.results import Result

_SETTINGS = {"batch_size": "Batch size", "context": "Prompt, tokens", "temperature": "Temperature"}
_FIGURES = {
    "Latency: ms between tokens": lambda row: 1e3 * row["seconds_per_token"],
    "Tokens/s, with the prompts": lambda row: row["tokens_per_second"],
}


def plot_generation(rows: Sequence[Result], path: Path) -> None:
    varied = [key for key in _SETTINGS if len({row[key] for row in rows}) > 1] or ["batch_size"]
    with figure(path, panels=len(varied), rows=len(_FIGURES), height=2.8) as panels:
        cells = ((label, key) for label in _FIGURES for key in varied)
        for axes, (label, key) in zip(panels, cells, strict=True):
            fixed = [other for other in _SETTINGS if other != key]
            shown = [row for row in rows if all(row[other] == rows[0][other] for other in fixed)]
            for model in dict.fromkeys(row["model"] for row in rows):
                points = [(r[key], _FIGURES[label](r)) for r in shown if r["model"] == model]
                axes.plot(*zip(*sorted(points), strict=True), "o-", label=model[-30:])
            scale = "linear" if key == "temperature" else "log"
            axes.set(xlabel=_SETTINGS[key], ylabel=label, xscale=scale, yscale="log")
            ticks = sorted({row[key] for row in shown})
            axes.set_xticks(ticks, [f"{tick:.4g}" for tick in ticks])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
        panels[0].legend(fontsize=8)
