"""Writes a study's page, and its numbers as JSON and CSV."""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterator

import yaml

from calm_jax._store.plots import embedded, figure
from calm_jax._store.storage import write_atomically, write_csv
from calm_jax._util.config import flatten
from calm_jax._util.paths import Path
from calm_jax._util.results import Result, result
from calm_jax._util.types import JsonObject
from calm_jax.answers.report.page import draw_at_k, render
from calm_jax.answers.report.summary import TextTable, show_number, show_rate, system_tables
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.answers.stats.scoring import with_intervals
from calm_jax.cache.size import show_bytes
from calm_jax.sample.bank import stored_rows
from calm_jax.study.causes import CAUSES
from calm_jax.study.cell import BANK
from calm_jax.study.contests import Contest, Effect
from calm_jax.study.forecast import Forecast
from calm_jax.study.outcome import Outcome
from calm_jax.study.plots import COSTS, best_by_budget, draw_differences, draw_frontier, draw_map
from calm_jax.study.results import Recommendation, Results, Standing
from calm_jax.study.settings import MODES
from calm_jax.text.columns import Row

FORMAT_VERSION = 1

_FLIPS_SHOWN = 5  # of each kind, for a cell
_TEXT_SHOWN = 1000  # characters
_CONTEST = "Cell", "Less", "Delivered", "Verdict", "By a vote, if selectors differ"
_SHORTFALLS = "Cut off, %", "Unread, %", "Blocks fell back, %", "Pruned, %"


@result
class StudyPlan(Result):
    """What a dry run of `run_study` returns: each cell's name and labels."""

    cells: list[dict[str, str]]
    forecast: Forecast


@result
class BudgetResult(Result):
    name: str
    budget_bytes: int | None
    deadline: float | None
    recommendation: Recommendation


@result
class StudyResult(Result):
    """What `run_study` returns: results.json. Several `budgets` have their own limits."""

    format_version: int
    report: str
    table: str
    recommendation: Recommendation
    budget_bytes: int | None
    deadline: float | None
    budgets: list[BudgetResult]
    tolerance: float
    unreadable_golds: int
    cells: list[JsonObject]
    comparisons: list[JsonObject]
    compression: list[JsonObject]
    pruning: list[JsonObject]
    overview: list[list[str]] = dataclasses.field(repr=False)


def write_report(results: Results, out: Path) -> StudyResult:
    page, table = out / "report.html", out / "results.csv"
    settings, budgets = results.study.settings, results.budgets
    found = StudyResult(
        format_version=FORMAT_VERSION,
        report=str(page),
        table=str(table),
        recommendation=results.recommendation(),
        budget_bytes=settings.budget if len(budgets) == 1 else None,
        deadline=settings.deadline if len(budgets) == 1 else None,
        budgets=[_budget_result(budget) for budget in budgets],
        tolerance=settings.tolerance,
        unreadable_golds=results.unreadable_golds,
        cells=[with_intervals(outcome.summary()) for outcome in results.outcomes],
        comparisons=[with_intervals(one) for budget in budgets for one in budget.contests],
        compression=[with_intervals(one) for budget in budgets for one in budget.effects],
        pruning=[with_intervals(one) for budget in budgets for one in budget.pruning],
        overview=overview(results.outcomes),
    )
    write_atomically(out / "results.json", json.dumps(found, indent=1) + "\n")
    write_csv(table, _spreadsheet(found.cells))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables have a name that a font lacks
        _write_plots(results, out)
        _write_page(results, page)
    return found


def _budget_result(budget: Standing) -> BudgetResult:
    return BudgetResult(
        name=budget.name,
        budget_bytes=budget.settings.budget,
        deadline=budget.settings.deadline,
        recommendation=budget.recommendation(),
    )


def _write_plots(results: Results, out: Path) -> None:
    timed = _mapped(results)
    if timed:
        with figure(out / "map.png", height=4.2) as (axes,):
            draw_map(timed, axes)
    gains = _gains(results)
    if gains:
        with figure(out / "effects.png", height=1 + 0.3 * len(gains), width=9) as (axes,):
            draw_differences(gains, axes)
    for mode in MODES:
        done = [outcome for budget in results.budgets for outcome in budget.modes.get(mode, ())]
        if done:
            with figure(out / f"frontier-{mode}.png", panels=2, height=4.2) as panels:
                for axes, cost in zip(panels, COSTS, strict=True):
                    draw_frontier(done, cost, axes, has_legend=cost == "memory")


def _gains(results: Results) -> dict[str, Estimate]:
    """Of each compression and each pruning, named by the cells' numbers in the report."""
    numbers = {outcome.cell.name: outcome.number for outcome in results.outcomes}
    gains = {}
    for budget in results.budgets:
        for contest in [*budget.effects, *budget.pruning]:
            pair = f"#{numbers[contest.first]} less #{numbers[contest.second]}"
            gains[f"{contest.first[-60:]} ({pair})"] = contest.difference
    return gains


def _mapped(results: Results) -> list[Outcome]:
    """The cells with a deadline, if they have several budgets."""
    timed = [outcome for outcome in results.outcomes if outcome.cell.has_deadline]
    return timed if len(best_by_budget(timed)) > 1 else []


def _spreadsheet(cells: list[JsonObject]) -> list[list[str]]:
    rows = []
    for cell in cells:
        own = {key: value for key, value in cell.items() if key not in ("scores", "intervals")}
        row = flatten(own)
        for key, bounds in flatten(cell["intervals"] or {}).items():
            if key in row:
                row[f"{key}.low"], row[f"{key}.high"] = bounds
        rows.append({key: value for key, value in row.items() if value is not None})
    header = list(dict.fromkeys(key for row in sorted(rows, key=len)[::-1] for key in row))
    return [header, *([str(row.get(key, "")) for key in header] for row in rows)]


def overview(outcomes: list[Outcome]) -> list[list[str]]:
    """A header, and a line for each cell."""
    lines = [["#", "Cell", "Delivered, %", "One attempt, %", "Attempts", "Peak", "Selector"]]
    for outcome in outcomes:
        cell, tree = outcome.summary(), outcome.tree
        words = [outcome.record["status"], "", "", "", ""]
        if tree:
            rates = map(show_rate, (outcome.delivered, tree["accuracy"]))
            costs = f"{cell['attempts_per_question']:.1f}", show_bytes(tree["peak_bytes"])
            words = [*rates, *costs, cell["selector"]]
        lines.append([str(outcome.number), outcome.cell.name, *words])
    for place, title in enumerate(_SHORTFALLS):
        if any(outcome.shortfalls[place] for outcome in outcomes):
            lines[0].append(title)
            for line, outcome in zip(lines[1:], outcomes, strict=True):
                line.append(f"{100 * outcome.shortfalls[place]:.1f}" if outcome.figures else "")
    return lines


def _write_page(results: Results, path: Path) -> None:
    done = [outcome for outcome in results.outcomes if outcome.figures]
    machines = {", ".join(map(" ".join, o.record.get("machine", {}).items())) for o in done}
    timed = _mapped(results)
    render(
        "study/report.html",
        path,
        version=FORMAT_VERSION,
        settings=results.study.settings,
        unreadable_golds=results.unreadable_golds,
        map=timed and embedded(functools.partial(draw_map, timed), 4.2),
        budgets=[_section(budget) for budget in results.budgets],
        costs=[TextTable("Time", list(_times(done))), TextTable("Memory", list(_memories(done)))],
        opened=max(done, key=lambda o: (not o.cell.has_deadline, o.tuning), default=None),
        cells=[
            (outcome, _at_k(outcome), list(system_tables(outcome.figures)))
            for outcome in done
            if outcome.figures
        ],
        source=yaml.safe_dump(results.study.source, sort_keys=False, allow_unicode=True),
        machines=sorted(machines),
    )


def _section(budget: Standing) -> dict[str, object]:
    by_name = {outcome.cell.name: outcome for outcome in budget.outcomes}
    returned = functools.cache(lambda name: _returned(by_name[name]))
    return {
        "title": budget.name and budget.title,
        "sentence": budget.recommendation().sentence,
        "settings": budget.settings,
        "modes": [
            {
                "name": mode,
                "title": MODES[mode],
                "plots": {
                    f"Delivered accuracy against {cost}": embedded(
                        functools.partial(draw_frontier, cells, cost), 4.2
                    )
                    for cost in COSTS
                },
                "table": TextTable("Cells", overview(cells)),
            }
            for mode, cells in reversed(budget.modes.items())
        ],
        "others": [outcome for outcome in budget.outcomes if not outcome.figures],
        "contests": _contests(budget),
        "effects": _effects(budget),
        "causes": _causes(budget),
        "pruning": _pruning(budget),
        "flips": [
            (effect, list(_flips(effect, returned)))
            for effect in budget.effects
            if any(effect.flips.values())
        ],
    }


def _contests(budget: Standing) -> TextTable:
    rows = [["Rival", "Its accuracy in tuning, %", "The choice less the rival, points", "Verdict"]]
    for rival, contest in zip(budget.ranked[1:], budget.contests, strict=True):
        difference = show_rate(contest.difference, "+")
        rows.append([contest.second, f"{100 * rival.tuning:.1f}", difference, contest.verdict])
    best = "".join(f"{o.cell.name} ({o.tuning:.1%} in tuning)" for o in budget.ranked[:1])
    return TextTable(f"{best} against each rival", rows)


def _delivered(contest: Contest) -> list[str]:
    return [show_rate(contest.difference, "+"), contest.verdict, show_rate(contest.by_vote, "+")]


def _effects(budget: Standing) -> TextTable:
    numbers = {outcome.cell.name: f"#{outcome.number}" for outcome in budget.outcomes}
    rows = [[*_CONTEST, "One attempt", "Verdict", "Gained", "Lost"]]
    for effect in budget.effects:
        delivered = _delivered(effect)
        one_attempt = show_rate(effect.accuracy["difference"], "+"), effect.accuracy["verdict"]
        counts = (str(len(ids)) for ids in effect.flips.values())
        rows.append([effect.first, numbers[effect.second], *delivered, *one_attempt, *counts])
    return TextTable("Each cell less its reference, in points", rows)


def _causes(budget: Standing) -> TextTable:
    rows = [["Cell", "Delivered", *map(str.capitalize, CAUSES.values()), "Main cause"]]
    for effect in budget.effects:
        if effect.causes:
            parts = (show_rate(x, "+") for x in (effect.difference, *effect.causes.values()))
            rows.append([effect.first, *parts, CAUSES.get(effect.cause or "", "none is clear")])
    return TextTable("Where each difference comes from, in points", rows)


def _pruning(budget: Standing) -> TextTable:
    by_name = {outcome.cell.name: outcome for outcome in budget.outcomes}
    rows = [[*_CONTEST, "Pruned, %", "Tokens, % of the other's"]]
    for contest in budget.pruning:
        pruned, whole = by_name[contest.first], by_name[contest.second]
        delivered = _delivered(contest)
        share = f"{100 * pruned.shortfalls.pruned_share:.1f}"
        tokens = f"{100 * pruned.tokens / whole.tokens:.0f}"
        rows.append([contest.first, f"#{whole.number}", *delivered, share, tokens])
    return TextTable("Each cell less the same without pruning, in points", rows)


def _returned(outcome: Outcome) -> dict[str, Row]:
    """For each question, the row likeliest to be returned."""
    likeliest: dict[str, Row] = {}
    for row in stored_rows(outcome.folder / BANK):
        if row["returned"] > likeliest.setdefault(row["question_id"], row)["returned"]:
            likeliest[row["question_id"]] = row
    return likeliest


def _flips(effect: Effect, returned: Callable[[str], dict[str, Row]]) -> Iterator[list[str]]:
    for kind, ids in effect.flips.items():
        for question in ids[:_FLIPS_SHOWN]:
            before = returned(effect.second)[question]
            after = returned(effect.first)[question]
            texts = before["question"], str(before["gold"]), before["text"], after["text"]
            yield [kind, *(t if len(t) <= _TEXT_SHOWN else f"{t[:_TEXT_SHOWN]}…" for t in texts)]


def _times(done: list[Outcome]) -> Iterator[list[str]]:
    yield ["Cell", "Latency p50, s", "p90", "p99", "Setting up, s", "Slots", "Attempts from"]
    for outcome in done:
        latencies = (show_number(seconds, ".3g") for seconds in outcome.tree["latency"].values())
        setting_up, slots = outcome.record["compile_seconds"], outcome.record["slots"]
        source = outcome.record.get("shared_from", "its own run")
        yield [outcome.cell.name, *latencies, f"{setting_up:.1f}", str(slots), source]


def _memories(done: list[Outcome]) -> Iterator[list[str]]:
    sizes = [outcome.record["memory"] for outcome in done]
    parts = ["weights", "verifier", "cache", "temporaries"]
    parts = [part for part in parts if any(size.get(part) for size in sizes)]
    yield ["Cell", *map(str.capitalize, parts)]
    for outcome, size in zip(done, sizes, strict=True):
        yield [outcome.cell.name, *(show_bytes(size[p]) if size.get(p) else "" for p in parts)]


def _at_k(outcome: Outcome) -> str | None:
    has_curves = len(outcome.tree.get("pass_at_k", ())) > 1
    return embedded(functools.partial(draw_at_k, outcome.tree), 4.2) if has_curves else None
