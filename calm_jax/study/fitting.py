"""How many attempts a cell runs at a time: as many as its memory and its deadline allow."""

import bisect
import math
from collections.abc import Iterable, Sequence

from calm_jax.answers.banks.columns import is_pruned
from calm_jax.answers.tasks.questions import Question
from calm_jax.cache.size import show_bytes
from calm_jax.errors import InputError
from calm_jax.study.question import COUNTED_AT, CellRules, QuestionRun
from calm_jax.study.settings import Procedure
from calm_jax.study.strategies import Engine, independent
from calm_jax.text.columns import Row

PROBES = 3  # tuning questions that a number of slots is timed on
SHARE_OF_DEADLINE = 2 / 3  # on a CPU, one question in twenty is a third slower than the median

_TRIALS = 5  # each compiles
_CLOSE_ENOUGH = 1.1
_PATIENCE = 4  # deadlines that a trial may take


class Infeasible(InputError):
    """A cell cannot keep to its budget, or its model cannot take its settings."""


def require_fit(memory: dict[str, int], budget: int | None, when: str) -> None:
    peak = sum(memory.values())
    if budget is not None and peak > budget:
        parts = ", ".join(f"{name} {show_bytes(size)}" for name, size in memory.items() if size)
        raise Infeasible(
            f"{when} it needs {show_bytes(peak)} ({parts}), and the budget is {show_bytes(budget)}."
        )


def fit_memory(engine: Engine, most: int, budget: int | None) -> None:
    """Leaves `engine` with the most slots, to within a tenth, whose measured peak fits.

    Temporaries are known only after compiling, so each guess is interpolated from the last trials.
    """
    if budget is None:
        return engine.resize(most)
    require_fit({"weights and cache": engine.least_bytes(1)}, budget, "For one attempt")
    slots = bisect.bisect_right(range(1, most + 1), budget, key=engine.least_bytes)
    fits = 0, 0  # slots, and their peak
    too_many = None
    for trial in range(_TRIALS):
        engine.resize(slots)
        peak = sum(engine.memory().values())
        if peak <= budget:
            fits = slots, peak
        else:
            too_many = slots, peak
        if too_many is None or too_many[0] == 1:
            break
        if fits[0]:
            share = (budget - fits[1]) / (too_many[1] - fits[1])
            slots = fits[0] + int(share * (too_many[0] - fits[0]))
            if slots < _CLOSE_ENOUGH * fits[0]:
                break
        elif trial:
            slots = 1
        else:  # as if fewer slots needed as many temporaries
            spare = budget - (peak - engine.least_bytes(slots))
            slots = max(bisect.bisect_right(range(1, slots), spare, key=engine.least_bytes), 1)
    engine.resize(max(fits[0], 1))
    require_fit(engine.memory(), budget, "For one attempt")


def warm_up(engine: Engine, question: Question) -> None:
    """A program's first call is slower than the rest."""
    engine.ask(question)
    engine.start(range(engine.slots))
    engine.advance(1, until_one_ends=False)


def seconds_for_half(rows: Iterable[Row], slots: int) -> float:
    """Until half of a question's first batch had run to their ends, and counted."""
    first = [row for row in rows if row["attempt"] < slots and not is_pruned(row)]
    times = sorted(row.get(COUNTED_AT, math.inf) for row in first)
    return times[(slots - 1) // 2] if 2 * len(times) >= slots else math.inf


def fit_deadline(engine: Engine, rules: CellRules, questions: Sequence[Question]) -> None:
    """Lowers the slots until half of a full batch ends well in time, at each of `questions`."""
    allowed = SHARE_OF_DEADLINE * rules.deadline
    slower = None  # the slots and the seconds of the last trial

    def time_batch(question: Question) -> tuple[float, bool]:
        """The seconds, and whether they are more than a lower bound."""
        patient = rules._replace(limit=engine.slots, deadline=_PATIENCE * rules.deadline)
        run = QuestionRun(patient, question)
        engine.ask(question)
        independent(engine, run, Procedure())
        seconds = seconds_for_half(run.rows, engine.slots)
        return min(seconds, run.seconds), seconds < math.inf

    while engine.slots > 1:
        slots = engine.slots
        late = next((trial for trial in map(time_batch, questions) if trial[0] > allowed), None)
        if not late:
            return
        seconds, is_known = late
        fewer = slots * allowed / seconds
        if is_known and slower and slower[1] > seconds:  # two trials show the prompt's fixed cost
            line = slots - (seconds - allowed) * (slower[0] - slots) / (slower[1] - seconds)
            fewer = min(fewer, max(line, fewer / 2))
        slower = (slots, seconds) if is_known else None
        engine.resize(max(int(min(fewer, slots / _CLOSE_ENOUGH)), 1))
        warm_up(engine, questions[0])
