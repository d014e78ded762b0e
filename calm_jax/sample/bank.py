"""Fills a bank: all of it or a shard, from the start or from where a run was killed."""

import collections
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from calm_jax._util.paths import Path
from calm_jax._util.progress import progress
from calm_jax.answers.banks.writer import write_bank
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.errors import InputError
from calm_jax.text.columns import Row

MAX_ATTEMPTS = 2**24  # of one run, over all its questions
FALLBACK_SHARE = "fallback_share"  # a column


class DrawingCost(NamedTuple):
    """Of the attempts that one call delivered."""

    attempts: int = 0
    tokens: int = 0
    seconds: float = 0.0  # on the clock, from when everything was compiled
    device_seconds: float = 0.0  # prefill and decoding
    setup_seconds: float = 0.0  # compiling
    cache_bytes: int = 0
    restarts: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.device_seconds if self.tokens else 0.0

    def redone(self, again: "DrawingCost") -> "DrawingCost":
        """With the cost of making some of the same attempts again."""
        return DrawingCost(
            attempts=self.attempts,
            tokens=self.tokens + again.tokens,
            seconds=self.seconds + again.seconds,
            device_seconds=self.device_seconds + again.device_seconds,
            setup_seconds=self.setup_seconds + again.setup_seconds,
            cache_bytes=max(self.cache_bytes, again.cache_bytes),
            restarts=self.restarts + again.restarts,
        )


Wanted = Callable[[Question, int], bool]  # whether to make a question's attempt of this number
# Given which attempts are wanted, it makes them and passes on each one's row.
Draw = Callable[[Wanted, Callable[[Row], None]], DrawingCost]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BankJob:
    """What one worker adds to a bank."""

    out: Path
    task: Task
    attempts: int
    system: str
    questions: Sequence[Question]  # those of the task that fall to this worker
    circumstances: Mapping[str, Any]  # what `write_bank` keeps beside the settings

    def fill(self, settings: Mapping[str, Any], draw: Draw, in_order: bool) -> dict[str, Any]:
        """Appends the attempts that the bank lacks. One with other `settings` is refused.

        If `in_order`, a row waits for those before it, so that the file does not depend on kills.
        """
        require_count(self.task, self.attempts)
        questions = self.questions
        settings = {"system": self.system, **self.task.settings, **settings}
        asked = {"asked": [question.id for question in questions], "attempts": self.attempts}
        circumstances = {**self.circumstances, **asked, "left_out": self.task.left_out}
        with write_bank(self.out, settings, self.task.questions, circumstances) as bank:
            places = [(question.id, n) for question in questions for n in range(self.attempts)]
            queue = collections.deque(p for p in places if (self.system, *p) not in bank.done)
            missing, early = set(queue), dict[tuple[str, int], Row]()

            def store(row: Row) -> None:
                early[row["question_id"], row["attempt"]] = row
                ready = [] if in_order else [early.popitem()[1]]
                while queue and queue[0] in early:
                    ready.append(early.pop(queue.popleft()))
                if ready:
                    bank.append(ready)
                advance(1)

            with progress("Sampling", len(places), len(places) - len(queue)) as advance:
                cost = draw(lambda question, number: (question.id, number) in missing, store)
        answered = {question_id for _, question_id, _ in bank.done}
        costs = "tokens_per_second", "seconds", "setup_seconds", "cache_bytes", "restarts"
        return {
            "bank": str(self.out),
            "system": self.system,
            "questions": len(questions),
            "attempts": self.attempts,
            "rows": len(bank.done),
            "new_rows": cost.attempts,
            "missing_questions": sum(question.id not in answered for question in questions),
            "missing_attempts": len(missing) - cost.attempts,
            "unreadable_golds": len(self.task.left_out),
            "truncated": bank.truncated,
            "max_new_tokens": settings["max_new_tokens"],
            **{key: getattr(cost, key) for key in costs},
        }


def shard_of(asked: Task, whole: Task, shard: tuple[int, int]) -> list[Question]:
    """Every n-th question of the `whole` task, so that shards agree whichever sample is `asked`."""
    index, count = shard
    places = {question.id: place for place, question in enumerate(asked.questions)}
    places |= {question.id: place for place, question in enumerate(whole.questions)}
    return [question for question in asked.questions if places[question.id] % count == index]


def stored_rows(out: Path) -> Iterator[Row]:
    """Of a bank that `BankJob.fill` has opened, and so found whole."""
    with open(out, "rb") as file:
        yield from (json.loads(line) for line in file if not line.isspace())


def require_count(task: Task, attempts: int) -> None:
    if not 1 <= attempts * len(task.questions) <= MAX_ATTEMPTS:
        raise InputError(
            f"One run makes 1 to {MAX_ATTEMPTS:,} attempts, not {attempts:,} at each of "
            f"{len(task.questions):,} questions. Change `attempts` or `questions`."
        )
