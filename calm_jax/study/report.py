"""Writes a study's page, and its numbers as JSON and CSV."""

import functools
import json
import warnings
from collections.abc import Iterator
from typing import Any

import yaml

from calm_jax._store.plots import embedded, figure
from calm_jax._store.storage import write_atomically, write_csv
from calm_jax._util.config import flatten
from calm_jax._util.paths import Path
from calm_jax.answers.report.page import draw_at_k, render
from calm_jax.answers.report.summary import TextTable, show_number, show_rate, system_tables
from calm_jax.answers.stats.scoring import with_intervals
from calm_jax.cache.size import show_bytes
from calm_jax.study.causes import CAUSES
from calm_jax.study.cell import BANK, read_rows
from calm_jax.study.outcome import Outcome
from calm_jax.study.plots import COSTS, best_by_budget, draw_frontier, draw_map
from calm_jax.study.results import Results, Standing
from calm_jax.study.settings import MODES

FORMAT_VERSION = 1

_FLIPS_SHOWN, _TEXT_SHOWN = 5, 1000  # of each kind for a cell; characters
_SHORTFALLS = "Cut off, %", "Unread, %", "Blocks fell back, %"


def write_report(results: Results, out: Path) -> dict[str, Any]:
    """The result is the content of results.json."""
    files = {"report": out / "report.html", "table": out / "results.csv"}
    cells = [with_intervals(outcome.summary()) for outcome in results.outcomes]
    budgets = results.budgets
    result: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        **{name: str(path) for name, path in files.items()},
        "recommendation": results.recommendation(),
        **{key: value if len(budgets) == 1 else None for key, value in _limits(budgets[0]).items()},
        "budgets": [
            {"name": one.name, **_limits(one), "recommendation": one.recommendation()}
            for one in budgets
        ],
        "tolerance": results.study.settings.tolerance,
        "unreadable_golds": results.unreadable_golds,
        "cells": cells,
        "comparisons": [with_intervals(one) for budget in budgets for one in budget.contests],
        "compression": [with_intervals(one) for budget in budgets for one in budget.effects],
    }
    write_atomically(out / "results.json", json.dumps(result, indent=1) + "\n")
    write_csv(files["table"], _spreadsheet(cells))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the tables have a name that a font lacks
        if timed := _mapped(results):
            with figure(out / "map.png", height=4.2) as (axes,):
                draw_map(timed, axes)
        for mode in dict.fromkeys(mode for budget in budgets for mode in budget.modes):
            done = [outcome for budget in budgets for outcome in budget.modes.get(mode, ())]
            with figure(out / f"frontier-{mode}.png", panels=2, height=4.2) as panels:
                for axes, cost in zip(panels, COSTS, strict=True):
                    draw_frontier(done, cost, axes, has_legend=cost == "memory")
        _write_page(results, files["report"])
    return result


def _limits(budget: Standing) -> dict[str, Any]:
    return {"budget_bytes": budget.settings.budget, "deadline": budget.settings.deadline}


def _mapped(results: Results) -> list[Outcome]:
    """The cells with a deadline, if they have several budgets."""
    timed = [outcome for outcome in results.outcomes if outcome.cell.has_deadline]
    return timed if len(best_by_budget(timed)) > 1 else []


def _spreadsheet(cells: list[dict[str, Any]]) -> list[list[str]]:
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
        cell, tree, words = outcome.summary(), outcome.tree, [outcome.record["status"], *[""] * 4]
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


def _section(budget: Standing) -> dict[str, Any]:
    by_name = {outcome.cell.name: outcome for outcome in budget.outcomes}
    returned = functools.cache(lambda name: _returned(by_name[name]))
    return {
        "title": budget.name and budget.title,
        "sentence": budget.recommendation()["sentence"],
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
        "flips": [
            (effect, list(_flips(effect, returned)))
            for effect in budget.effects
            if any(effect["flips"].values())
        ],
    }


def _contests(budget: Standing) -> TextTable:
    rows = [["Rival", "Its accuracy in tuning, %", "The choice less the rival, points", "Verdict"]]
    for rival, one in zip(budget.ranked[1:], budget.contests, strict=True):
        difference = show_rate(one["difference"], "+")
        rows.append([one["second"], f"{100 * rival.tuning:.1f}", difference, one["verdict"]])
    best = "".join(f"{o.cell.name} ({o.tuning:.1%} in tuning)" for o in budget.ranked[:1])
    return TextTable(f"{best} against each rival", rows)


def _effects(budget: Standing) -> TextTable:
    numbers = {outcome.cell.name: f"#{outcome.number}" for outcome in budget.outcomes}
    rows = [["Cell", "Less", "Delivered", "Verdict", "One attempt", "Verdict", "Gained", "Lost"]]
    for one in budget.effects:
        judged = ((show_rate(x["difference"], "+"), x["verdict"]) for x in (one, one["accuracy"]))
        counts = (str(len(ids)) for ids in one["flips"].values())
        names = one["first"], numbers[one["second"]]
        rows.append([*names, *(word for pair in judged for word in pair), *counts])
    return TextTable("Each cell less its reference, in points", rows)


def _causes(budget: Standing) -> TextTable:
    rows = [["Cell", "Delivered", *map(str.capitalize, CAUSES.values()), "Main cause"]]
    for one in (one for one in budget.effects if one["causes"]):
        parts = (show_rate(x, "+") for x in (one["difference"], *one["causes"].values()))
        rows.append([one["first"], *parts, CAUSES.get(one["cause"], "none is clear")])
    return TextTable("Where each difference comes from, in points", rows)


def _returned(outcome: Outcome) -> dict[str, dict[str, Any]]:
    """For each question, the row likeliest to be returned."""
    likeliest: dict[str, dict[str, Any]] = {}
    for row in read_rows(outcome.folder / BANK):
        if row["returned"] > likeliest.setdefault(row["question_id"], row)["returned"]:
            likeliest[row["question_id"]] = row
    return likeliest


def _flips(effect: dict[str, Any], returned: Any) -> Iterator[list[str]]:
    for kind, ids in effect["flips"].items():
        for question in ids[:_FLIPS_SHOWN]:
            before, after = (returned(effect[side])[question] for side in ("second", "first"))
            texts = before["question"], str(before["gold"]), before["text"], after["text"]
            yield [kind, *(t[:_TEXT_SHOWN] + "…" * (len(t) > _TEXT_SHOWN) for t in texts)]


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
