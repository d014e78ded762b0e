"""Scores as tables of text, for a terminal and for the page."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from calm_jax.answers.stats.figures import RETURNED, Figures
from calm_jax.answers.stats.intervals import Estimate, FigureTree
from calm_jax.answers.stats.scoring import Scores

NAMES = {
    "pass_at_k": "Pass@k (the oracle's ceiling)",
    "pass_hat_k": "Pass^k (all correct)",
    "geom_at_k": "Geom@k",
    "benign_pass_at_k": "BenignPass@k",
    "first": "First attempt",
    "majority": "Majority vote",
    "weighted": "Weighted vote",
    "confidence": "Highest confidence",
    "lowest_window": "Most confident lowest window",
    "tail": "Most confident tail",
    "verifier": "Verifier",
    "learned": "Learned from signals",
    "length_only": "Learned from length",
    "returned": "Returned by the system",
}
LEGEND = (
    "Rates are in percent. Brackets hold 95% intervals for new questions of the same kind; a "
    "posterior's are for more attempts at these questions."
)

_WIDEST = 4  # columns of k in one table
_COSTS = {"tokens": "Tokens", "seconds": "Seconds", "verifier_seconds": "Verifier's seconds"}
_SHORTFALLS = {
    "missing_questions": "lacks {missing_questions:,} of {asked:,} questions",
    "unreadable_golds": "{unreadable_golds:,} of {asked:,} questions left out for their golds",
    "lost_attempts": "{lost_attempts:,} failed or unscored attempts left out",
    "partly_correct": "{partly_correct:,} partly correct",
    "truncated": "{truncated:,} cut off",
    "pruned": "{pruned:,} pruned",
    "unreadable": "{unreadable:,} unreadable",
    "other_temperature": "{other_temperature:,} drawn in part at another temperature "
    "({fallback_share:.1%} of blocks)",
    "tempered_signals": "{tempered_signals:,} with signals taken after the temperature",
}


class TextTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


def system_tables(figures: Figures) -> Iterator[TextTable]:
    tree = figures.tree
    yield TextTable(_headline(figures), [["Figure", "Value"], *_overview(tree)])
    at_k = {NAMES[name]: tree[name] for name in NAMES if name.endswith("_k") and name in tree}
    at_k |= {NAMES[name]: rates for name, rates in tree["delivered"].items()}
    for start in range(0, len(figures.ks) if at_k else 0, _WIDEST):
        ks = figures.ks[start : start + _WIDEST]
        header = [k_label(k, tree) for k in ks]
        rows = [[name, *(show_rate(rates.get(str(k))) for k in ks)] for name, rates in at_k.items()]
        what = "Mean score" if "partly_correct" in tree else "Discovered, repeated and"
        yield TextTable(f"{what} delivered from k attempts", [["", *header], *rows])
    if figures.fewest < figures.most or not tree["independent"] or RETURNED in figures.rates:
        rows = [[NAMES[name], show_rate(rate)] for name, rate in tree["delivered_from_all"].items()]
        if "any_correct" in tree:
            rows.insert(0, ["Any correct (the oracle's ceiling)", show_rate(tree["any_correct"])])
        yield TextTable("From all of a question's attempts", [["", _mean_name(tree)], *rows])
    tail = tree.get("tail_pass_at_k", {}).get(str(figures.ks[-1]), ())
    if len(tail) > 2:
        thresholds = sorted({1 + round(n * (len(tail) - 1) / 3) for n in range(4)})
        rows = [[f"t = {t}" for t in thresholds], [show_rate(tail[t - 1]) for t in thresholds]]
        label = " (extrapolated)" if tree["extrapolated"] else ""
        yield TextTable(f"TailPass@{len(tail)}{label}: at least t correct", rows)
    if "predictors" in tree:
        rows = [
            [NAMES[name], show_number(one["auroc"], ".3f"), show_number(one["brier"], ".3f")]
            for name, one in tree["predictors"].items()
        ]
        title = f"Predicting which attempts are correct, on held-out {figures.settings.split}s"
        yield TextTable(title, [["", "AUROC", "Mean squared error"], *rows])
    for kind in (kind for kind in ("domains", "categories") if kind in tree):
        rows = [
            [tag, f"{x['questions']:,}", show_rate(x["accuracy"])] for tag, x in tree[kind].items()
        ]
        yield TextTable(kind.capitalize(), [["", "Questions", _mean_name(tree)], *rows])


def comparison_tables(scores: Scores) -> Iterator[TextTable]:
    tolerance = f"tolerance ±{100 * scores.settings.tolerance:g}"
    for one in scores.pairs:
        title = "{system}: {first} less {second}, on {questions:,} pairs".format(**one)
        basis = _resting_on(scores, [one["system"]])
        yield TextTable(f"{title}, {tolerance}{basis}", _differences(one))
    for one in scores.comparisons:
        title = "{first} less {second}, on {questions:,} questions".format(**one)
        basis = _resting_on(scores, [one["first"], one["second"]])
        yield TextTable(f"{title}, {tolerance}{basis}", _differences(one))
    rankings = scores.rankings
    if rankings:
        strengths, abilities = rankings["bradley_terry"], rankings["rasch"]
        rows = [
            [name, show_number(strengths[name], "+z.2f"), show_number(abilities[name], "+z.2f")]
            for name in sorted(strengths, key=lambda name: -round(strengths[name].value, 4))
        ]
        title = "Rankings in log-odds, on {questions:,} questions, {attempts:,} attempts of each"
        basis = _resting_on(scores, strengths)
        yield TextTable(title.format(**rankings) + basis, [["", "Bradley–Terry", "Rasch"], *rows])
        stability = rankings.get("stability")
        if stability:
            taus = ["Kendall's τ", *(f"{tau:.2f}" for tau in stability.values())]
            title = "How well the ranking by accuracy from k attempts agrees with that from all"
            yield TextTable(title, [["", *(f"k = {k}" for k in stability)], taus])


def _mean_name(tree: FigureTree) -> str:
    return "Mean score" if "partly_correct" in tree else "Accuracy"


def _headline(figures: Figures) -> str:
    each = " to ".join(f"{n:,}" for n in sorted({figures.fewest, figures.most}))
    tree = figures.tree
    counts = (
        "{0}: {correct:,} correct of {attempts:,} attempts, {1} at each of {questions:,} questions"
    )
    parts = [counts.format(figures.name, each, **tree), *_shortfalls(tree)]
    if "regraded" in tree:
        parts.append(
            "{differ:,} of the file's {compared:,} verdicts differ".format(**tree["regraded"])
        )
    return "; ".join(parts)


def _shortfalls(tree: FigureTree) -> list[str]:
    asked = tree["questions"] + tree.get("missing_questions", 0) + tree.get("unreadable_golds", 0)
    unreadable = tree["unanswered"] - tree["truncated"] - tree.get("pruned", 0)
    counts = tree | {"asked": asked, "unreadable": unreadable}
    return [words.format(**counts) for name, words in _SHORTFALLS.items() if counts.get(name)]


def _resting_on(scores: Scores, names: Iterable[str]) -> str:
    """Goes after the title of a table that compares these systems."""
    found = {name: _shortfalls(scores.systems[name].tree) for name in names}
    return "".join(f" ({name}: {'; '.join(parts)})" for name, parts in found.items() if parts)


def _overview(tree: FigureTree) -> Iterator[list[str]]:
    yield [_mean_name(tree), show_rate(tree["accuracy"])]
    weighted = tree.get("task_weighted")
    if weighted:
        yield [f"{_mean_name(tree)}, with weights for tasks", show_rate(weighted["accuracy"])]
        for name in (name for name in weighted["delivered_from_all"] if name != "first"):
            rate = weighted["delivered_from_all"][name]
            yield [f"{NAMES[name]}, with weights for tasks", show_rate(rate)]
    posterior = tree.get("posterior")
    if posterior:
        prior = "Posterior accuracy, prior Beta({:g}, {:g})".format(*posterior["prior"])
        yield [prior, show_rate(posterior["accuracy"])]
        greedy = posterior.get("greedy")
        if greedy:
            title = (
                f"The same, with greedy answers to {greedy['questions']:,} questions in the prior"
            )
            yield [title, show_rate(greedy["accuracy"])]
        for name, share in posterior.get("outcomes", {}).items():
            yield [f"Posterior share, uniform Dirichlet: {name}", show_rate(share)]
        if "rubric" in posterior:
            yield ["Posterior score under the rubric", show_number(posterior["rubric"], ".3f")]
    for name, cost in tree.get("cost", {}).items():
        yield [
            f"{_COSTS[name]} for an attempt",
            show_number(cost, ".0f" if cost.value > 99 else ".3g"),
        ]
    for name, seconds in tree.get("latency", {}).items():
        yield [f"Seconds for a question, {name}", show_number(seconds, ".3g")]
    if "peak_bytes" in tree:
        yield ["Peak bytes", f"{tree['peak_bytes']:,}"]


def _differences(comparison: FigureTree) -> list[list[str]]:
    """Accuracy, and the rest at the largest k that both sides have."""
    differences, first, second = (comparison[key] for key in ("differences", "first", "second"))
    ks = [int(key.rpartition("/")[2]) for key in differences if key.startswith("delivered/")]
    mean = "Accuracy" if "outcomes" in comparison else "Mean score"
    k, shown = max(ks, default=0), {"accuracy": mean}
    if "task_weighted/accuracy" in differences:
        shown["task_weighted/accuracy"] = f"{mean}, with weights for tasks"
    for key in (key for key in differences if "/" in key and not key.startswith("task_")):
        name, last = key.split("/")[-2:]
        if k > 1 and last == str(k) and name != "first":
            shown[key] = f"{NAMES[name]}, k = {k}"
        elif name == "delivered_from_all" and last != "first" and (k < 2 or last == "returned"):
            shown[key] = f"{NAMES[last]}, from all"
    rows = [["", "Value", "Verdict"]]
    for key, name in shown.items():
        rows.append(
            [name, show_rate(differences[key]["difference"], "+"), differences[key]["verdict"]]
        )
    posterior = comparison.get("posterior")
    if posterior:
        chances = "better {better:.0%}, equivalent {equivalent:.0%}, worse {worse:.0%}"
        difference = show_rate(posterior["difference"], "+")
        rows.append(["Posterior accuracy", difference, chances.format(**posterior)])
    if "outcomes" not in comparison:
        return rows
    names = "Both correct", f"Only {first} correct", f"Only {second} correct", "Neither correct"
    cells = zip(names, comparison["outcomes"].values(), strict=True)
    return rows + [[name, show_rate(share), ""] for name, share in cells]


def k_label(k: int, tree: FigureTree) -> str:
    return f"k = {k} (extrapolated)" if k in tree.get("extrapolated", ()) else f"k = {k}"


def show_rate(figure: Estimate | None, sign: str = "") -> str:
    return show_number(Estimate(*(100 * x for x in figure)), f"{sign}z.1f") if figure else ""


def show_number(figure: Estimate, form: str) -> str:
    return "{} [{}, {}]".format(*(format(x, form) for x in figure))
