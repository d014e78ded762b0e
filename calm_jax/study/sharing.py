"""A cell's result from the run of one that differs from it only by a larger budget."""

import collections

from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.sample.bank import stored_rows
from calm_jax.study.cell import BANK, TUNING_BANK, rules_of, stamped, write_banks
from calm_jax.study.fitting import PROBES, SHARE_OF_DEADLINE, seconds_for_half
from calm_jax.study.question import CellRules, QuestionRun
from calm_jax.study.settings import Cell
from calm_jax.text.columns import Row


def _by_question(*banks: Path) -> dict[str, list[Row]]:
    found = collections.defaultdict(list)
    for bank in banks:
        for row in stored_rows(bank):
            found[row["question_id"]].append(row)
    return found


def can_stand_for(cell: Cell, other: Cell, source: Path, record: JsonObject) -> bool:
    """Whether `other`, done in `source`, chose its slots from more options and suits `cell` too."""
    if not other.memory >= cell.memory >= sum(record["memory"].values()):
        return False
    if other.deadline <= cell.deadline:
        return other.deadline == cell.deadline
    probes = list(_by_question(source / TUNING_BANK).values())[:PROBES]
    slowest = max(seconds_for_half(rows, record["slots"]) for rows in probes)
    return slowest <= SHARE_OF_DEADLINE * cell.deadline


def share(cell: Cell, source: Path, folder: Path) -> str:
    """Writes the banks with the attempts that counted in time, and gives the selector it chose."""
    task = cell.open_task()
    recorded = _by_question(source / TUNING_BANK, source / BANK)

    def answer(rules: CellRules, places: range) -> list[Row]:
        rows = []
        for place in places:
            question = task.questions[place]
            old = recorded[question.id]
            run = QuestionRun(rules, question)
            run.replay(old, old[0]["latency"])
            rows += stamped(run.close(cell.is_independent), old[0]["peak_bytes"])
        return rows

    return write_banks(cell, rules_of(cell, task, None, lambda: 0.0), folder, answer)
