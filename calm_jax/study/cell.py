"""Runs one cell: fits it into its budget, chooses its selector, and writes its banks."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Sequence

from calm_jax._store.manifests import Manifest
from calm_jax._store.storage import make_folder, write_atomically
from calm_jax._util.paths import Path
from calm_jax._util.progress import progress
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.columns import DEADLINE, FORMAT_VERSION
from calm_jax.answers.banks.reader import read_banks
from calm_jax.answers.banks.verifier import Verifier
from calm_jax.answers.stats.figures import Figures, ScoreSettings
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.study.choosing import open_selector
from calm_jax.study.fitting import (
    PROBES,
    Infeasible,
    fit_deadline,
    fit_memory,
    require_fit,
    warm_up,
)
from calm_jax.study.question import CellRules, QuestionRun
from calm_jax.study.settings import Cell
from calm_jax.study.strategies import STRATEGIES, Engine, tune_threshold
from calm_jax.text.columns import Row

BANK = "bank.jsonl"
TUNING_BANK = "tuning.jsonl"

_PARTS = ".questions"  # a file for each one answered, so that a kill loses at most one
_SLOTS = Manifest("slots.json", version=1)


def rules_of(
    cell: Cell, task: Task, verifier: Verifier | None, clock: Callable[[], float]
) -> CellRules:
    """With the selector for the tuning questions."""
    select = open_selector("verifier" if cell.verifies else "majority", cell.is_independent)
    limits = cell.settings.seed, cell.most_attempts, cell.deadline
    return CellRules(cell.name, task, *limits, select, verifier, clock)


def write_banks(
    cell: Cell, rules: CellRules, folder: Path, answer: Callable[[CellRules, range], list[Row]]
) -> str:
    """Gives the selector that it chose. `answer` takes the places of some of the questions."""
    places = range(len(rules.task.questions))
    split = cell.settings.tuning_questions
    tuning = answer(rules, places[:split])
    if all(row["stop_reason"] == DEADLINE for row in tuning):
        raise Infeasible(
            f"No attempt ended within the deadline of {rules.deadline:g} s, at any of the tuning "
            "questions."
        )
    tuning = [{key: row[key] for key in row if key != "returned"} for row in tuning]
    _write(folder / TUNING_BANK, tuning)
    selector = _best(cell.selectors, folder / TUNING_BANK)
    rules = rules._replace(select=open_selector(selector, cell.is_independent, tuning))
    _write(folder / BANK, answer(rules, places[split:]))
    return selector


def score_bank(bank: Path, settings: ScoreSettings) -> Figures:
    [(name, attempts)] = read_banks([bank]).systems.items()
    return Figures(name, attempts, settings)


def stamped(rows: Iterable[Row], peak_bytes: int) -> list[Row]:
    return [{"format_version": FORMAT_VERSION, **row, "peak_bytes": peak_bytes} for row in rows]


def _best(selectors: Sequence[str], bank: Path) -> str:
    """Of equals, the first listed."""
    delivered = score_bank(bank, ScoreSettings(k=[1])).tree["delivered_from_all"]
    return max(selectors, key=lambda one: delivered[one].value if one in delivered else -1)


def _write(bank: Path, rows: list[Row]) -> None:
    write_atomically(bank, "".join(json.dumps(row) + "\n" for row in rows))


class CellRun:
    def __init__(
        self,
        cell: Cell,
        task: Task,
        engine: Engine,
        folder: Path,
        verifier: Verifier | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._cell = cell
        self._settings = cell.settings
        self._engine = engine
        self._folder = folder
        self._rules = rules_of(cell, task, verifier, clock)
        self._compile_seconds = 0.0

    def run(self, on_pace: Callable[[float], None] | None = None) -> JsonObject:
        """`on_pace` is told the seconds for an attempt, as soon as a question has shown them."""
        self._on_pace = on_pace
        self._fit(self._rules.task.questions[: self._settings.tuning_questions])
        threshold = self._rules.threshold
        return {
            "selector": write_banks(self._cell, self._rules, self._folder, self._answer),
            "slots": self._engine.slots,
            **({} if threshold is None else {"threshold": threshold}),
            "memory": self._engine.memory(),
            "compile_seconds": self._compile_seconds,
        }

    def _fit(self, tuning: Sequence[Question]) -> None:
        parts = self._folder / _PARTS
        began = self._rules.clock()
        if _SLOTS.is_in(parts):  # timing it again might give another number
            fitted = _SLOTS.read(parts)
            self._engine.resize(fitted["slots"])
            warm_up(self._engine, tuning[0])
        else:
            fitted = self._fitted(tuning)
            make_folder(parts)
            _SLOTS.write(parts, fitted)
        self._rules = self._rules._replace(threshold=fitted.get("threshold"))
        self._compile_seconds += self._rules.clock() - began

    def _fitted(self, tuning: Sequence[Question]) -> JsonObject:
        engine, cell = self._engine, self._cell
        fit_memory(engine, cell.most_slots, self._settings.budget)
        warm_up(engine, tuning[0])
        if cell.has_deadline:
            fit_deadline(engine, self._rules, tuning[:PROBES])
        if not cell.procedure.tunes_threshold:
            return {"slots": engine.slots}
        return {"slots": engine.slots, "threshold": tune_threshold(engine, tuning, cell.procedure)}

    def _answer(self, rules: CellRules, places: range) -> list[Row]:
        rows = []
        title = "Reported questions" if places.start else "Tuning questions"
        with progress(title, len(places)) as advance:
            for place in places:
                part = self._folder / _PARTS / f"{place}.json"
                if not part.exists():
                    new = self._ask(rules, rules.task.questions[place])
                    write_atomically(part, json.dumps(new, allow_nan=False))
                rows += json.loads(part.read_bytes())
                advance(1)
        return rows

    def _ask(self, rules: CellRules, question: Question) -> list[Row]:
        procedure = self._cell.procedure
        run = QuestionRun(rules, question)
        self._engine.ask(question)
        STRATEGIES[procedure.strategy](self._engine, run, procedure)
        rows = run.close(self._cell.is_independent)
        memory = self._engine.memory()
        self._compile_seconds += run.compile_seconds
        if self._on_pace:
            self._on_pace(rows[0]["latency"] / len(rows))
            self._on_pace = None
        require_fit(memory, self._settings.budget, f"At the question {question.id}")
        return stamped(rows, sum(memory.values()))


def tidy(folder: Path) -> None:
    """Removes what only an unfinished cell needs."""
    shutil.rmtree(folder / _PARTS, ignore_errors=True)
