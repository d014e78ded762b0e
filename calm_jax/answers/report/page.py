"""The report: one page that opens offline."""

import functools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from calm_jax._store.plots import embedded
from calm_jax._store.storage import make_folder, require_ours, write_atomically
from calm_jax._util.paths import Path
from calm_jax.answers.banks.attempts import NO_ANSWER
from calm_jax.answers.report.summary import (
    LEGEND,
    NAMES,
    TextTable,
    comparison_tables,
    k_label,
    system_tables,
)
from calm_jax.answers.stats.figures import Figures
from calm_jax.answers.stats.intervals import Estimate, FigureTree
from calm_jax.answers.stats.scoring import SCORES_VERSION, Scores
from calm_jax.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PLOTTED = 12
_EXAMPLES = 10


def check_page(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`report` writes a page, so end {path} in .html.")
    require_ours(path, '<meta name="generator" content="calm score', overwrite)


def write_page(scores: Scores, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables have a name that a font lacks
        systems = [
            {
                "name": name,
                "tables": [*system_tables(figures), *_lost_votes(figures)],
                "plots": list(_plots(figures)) if place < _MOST_PLOTTED else [],
            }
            for place, (name, figures) in enumerate(scores.systems.items())
        ]
        height = min(1.2 + 0.3 * len(systems), 30)
        overview = embedded(functools.partial(_draw_accuracies, scores), height)
    render(
        "answers/report/page.html",
        path,
        version=SCORES_VERSION,
        legend=LEGEND,
        notes=scores.notes,
        overview=overview,
        systems=systems,
        comparisons=list(comparison_tables(scores)),
    )


def render(template: str, path: Path, **values: object) -> None:
    """Fills in a template of this package. Every value is escaped."""
    import jinja2  # slow to import

    loader = jinja2.PackageLoader("calm_jax", "")
    pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = pages.get_template(template).render(values)
    make_folder(path.parent)
    write_atomically(path, page.encode(errors="backslashreplace"))


def _lost_votes(figures: Figures) -> Iterator[TextTable]:
    """Some questions at which the system found the answer, and the vote did not return it."""
    attempts, votes = figures.attempts, figures.rates.get(("delivered_from_all", "majority"))
    if votes is None or attempts.answers is None:
        return
    rows = []
    for place in np.flatnonzero((attempts.successes > 0) & (votes == 0))[:_EXAMPLES]:
        answers = attempts.answers[attempts.starts[place] :][: attempts.counts[place]]
        codes, counts = np.unique(answers[answers != NO_ANSWER], return_counts=True)
        leaders = np.argsort(-counts, kind="stable")[:4]
        tally = ", ".join(f"{attempts.answer_names[codes[i]][:60]} (×{counts[i]})" for i in leaders)
        rows.append([attempts.ids[place], attempts.golds[place][:60], tally])
    if rows:
        yield TextTable("Found, but outvoted: examples", [["Question", "Gold", "Answers"], *rows])


def _plots(figures: Figures) -> Iterator[tuple[str, str]]:
    tree = figures.tree
    if len(tree.get("pass_at_k", ())) > 1:
        yield "Discovery, repeatability and delivery", embedded(lambda a: draw_at_k(tree, a), 4.2)
        yield "The chance of at least t correct", embedded(lambda a: _draw_tail(tree, a), 4.2)
    if "predictors" in tree:
        yield "Calibration, held out", embedded(lambda a: _draw_calibration(tree, a), 4.2)


def _curve(
    axes: "Axes", x: Sequence[int], figures: Iterable[Estimate], style: str, label: str
) -> None:
    value, low, high = 100 * np.array(list(figures)).T
    (line,) = axes.plot(x, value, style, markersize=3, label=label)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.08, linewidth=0)


def draw_at_k(tree: FigureTree, axes: "Axes") -> None:
    for name, style in ("pass_at_k", "k--"), ("pass_hat_k", "k:"):
        _curve(axes, [int(k) for k in tree[name]], tree[name].values(), style, label=NAMES[name])
    for name, rates in tree["delivered"].items():
        _curve(axes, [int(k) for k in rates], rates.values(), "o-", label=NAMES[name])
    ks = [int(k) for k in tree["pass_at_k"]]
    if tree["extrapolated"]:
        start = max(tree["attempts_per_question"][0], ks[0])
        axes.axvspan(start, ks[-1], color="grey", alpha=0.15, label="Extrapolated")
    axes.set_xscale("log", base=2)
    axes.set_xticks(ks, [str(k) for k in ks], minor=False)
    axes.set(xlabel="Attempts, k", ylabel="Correct, %")
    axes.figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)


def _draw_tail(tree: FigureTree, axes: "Axes") -> None:
    for k, profile in list(tree["tail_pass_at_k"].items())[-3:]:
        _curve(axes, range(1, len(profile) + 1), profile, "o-", label=k_label(int(k), tree))
    axes.set(xlabel="Correct attempts needed, t", ylabel="TailPass@k, %")
    axes.locator_params(axis="x", integer=True)
    axes.legend(fontsize=8)


def _draw_calibration(tree: FigureTree, axes: "Axes") -> None:
    axes.plot([0, 100], [0, 100], "k:", linewidth=1)
    for name, predictor in tree["predictors"].items():
        bins = predictor["calibration"]
        predicted, observed = [100 * b["predicted"] for b in bins], [b["observed"] for b in bins]
        axes.errorbar(predicted, *_bars(observed), fmt="o-", markersize=3, label=NAMES[name])
    axes.set(xlabel="Predicted accuracy, %", ylabel="Observed accuracy, %")
    axes.legend(fontsize=8)


def _draw_accuracies(scores: Scores, axes: "Axes") -> None:
    values, errors = _bars([figures.tree["accuracy"] for figures in scores.systems.values()])
    names = [
        ascii(name[:24])[1:-1] if not name.isprintable() else name[:24] for name in scores.systems
    ]
    axes.errorbar(values, range(len(names)), xerr=errors, fmt="o", capsize=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Accuracy of one attempt, %", ylim=(len(names) - 0.5, -0.5))


def _bars(figures: list[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    value, low, high = 100 * np.array(figures).T
    return value, np.array([value - low, high - value])
