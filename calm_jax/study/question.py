"""The attempts at one question that count, and the time that they took."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calm_jax.answers.banks.columns import DEADLINE, is_pruned
from calm_jax.answers.banks.verifier import Compiles, Verifier, verified
from calm_jax.answers.banks.writer import attempt_row
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.sample.bank import FALLBACK_SHARE
from calm_jax.text.columns import Row

COUNTED_AT = "counted_at"  # a column: the seconds from the start of its question

Reply = Row  # what `attempt_row` takes of an attempt, and any FALLBACK_SHARE
Replies = dict[int, Reply]  # by the attempts' numbers


class CellRules(NamedTuple):
    """What holds for all of a cell's questions."""

    system: str
    task: Task
    seed: int
    limit: int  # of attempts
    deadline: float  # seconds
    select: Callable[[list[Row]], np.ndarray]  # gives each row's chance of being returned
    verifier: Verifier | None = None
    clock: Callable[[], float] = time.perf_counter
    threshold: float | None = None  # for pruning, if the tuning questions have set one


class QuestionRun:
    """Its clock runs from its creation, but not while a verifier compiles."""

    def __init__(self, rules: CellRules, question: Question) -> None:
        self.rules = rules
        self.question = question
        self.rows: list[Row] = []
        self._ballots = rules.task.ballots(question)
        self.compile_seconds = 0.0
        self._chances: dict[int, float] = {}  # of being returned, by the attempts' numbers
        self._start = rules.clock()

    @property
    def seconds(self) -> float:
        return self.rules.clock() - self._start - self.compile_seconds

    @property
    def is_late(self) -> bool:
        return self.seconds > self.rules.deadline

    def add(self, replies: Replies) -> None:
        """An attempt counts once it is read, verified and has been before the selector in time."""
        items = sorted(replies.items())
        # Verifying is slow, so the deadline may come between two attempts.
        for group in [[item] for item in items] if self.rules.verifier else [items]:
            if not group or self.is_late:
                return
            new = [self._row(*item) for item in group]
            rows = sorted(self.rows + new, key=lambda row: row["attempt"])
            has_news = not all(map(is_pruned, new))
            chances = self._select(rows) if has_news else self._chances
            seconds = self.seconds
            if seconds <= self.rules.deadline:
                self.rows, self._chances = rows, chances
                for row in new:
                    row[COUNTED_AT] = seconds

    def replay(self, rows: Sequence[Row], latency: float) -> None:
        """Takes what counted in time, of a run under a deadline at least as long."""
        in_time = (r for r in rows if COUNTED_AT in r and r[COUNTED_AT] <= self.rules.deadline)
        self.rows = [row | {"system": self.rules.system} for row in in_time]
        self._chances = self._select(self.rows)
        self._start -= latency

    def _select(self, rows: Sequence[Row]) -> dict[int, float]:
        kept = [row for row in rows if not is_pruned(row)]
        chances = self.rules.select(kept).tolist() if kept else []
        return {row["attempt"]: chance for row, chance in zip(kept, chances, strict=True)}

    def promise(self, replies: Sequence[Reply]) -> list[float]:
        """How good each unfinished attempt looks, to the verifier or else to the model itself."""
        if self.rules.verifier:
            texts = [reply["text"] for reply in replies]
            self._compile(texts)
            scores = self.rules.verifier(self.question.text, texts)
        else:
            signal = "log_probability" if "log_probability" in replies[0] else "agreement"
            scores = [reply[signal] for reply in replies]
        return np.nan_to_num(np.array(scores, float), nan=-math.inf).tolist()

    def close(self, independent: bool) -> list[Row]:
        """Rows for the bank. A question without an attempt in time gets one that is wrong."""
        latency = min(self.seconds, self.rules.deadline)
        nothing: Reply = {"text": "", "tokens": [], "stop_reason": "length", "seconds": latency}
        rows = self.rows or [self._row(0, nothing) | {"stop_reason": DEADLINE}]
        chances = (float(self._chances.get(row["attempt"], 0)) for row in rows)
        return [
            row | {"independent": independent, "returned": chance, "latency": latency}
            for row, chance in zip(rows, chances, strict=True)
        ]

    def _row(self, number: int, reply: Reply) -> Row:
        system, task, seed, *_ = self.rules
        measures = {name: value for name, value in reply.items() if name != FALLBACK_SHARE}
        row = attempt_row(system, task, self.question, number, seed=seed, **measures)
        if FALLBACK_SHARE in reply:
            row[FALLBACK_SHARE] = reply[FALLBACK_SHARE]
        if row["answer"] is not None:
            row["answer"] = self._ballots.vote(row["answer"], row["text"])
        if not self.rules.verifier or is_pruned(row):
            return row
        self._compile([row["text"]])
        return row | verified(self.rules.verifier, row)

    def _compile(self, texts: list[str]) -> None:
        if isinstance(self.rules.verifier, Compiles):
            began = self.rules.clock()
            self.rules.verifier.compile(self.question.text, texts)
            self.compile_seconds += self.rules.clock() - began
