"""Three ways to spend a question's budget: independent attempts, stopping early, and search."""

import collections
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from scipy import special

from calm_jax.answers.tasks.questions import Question
from calm_jax.study.question import QuestionRun, Replies
from calm_jax.study.settings import Procedure
from calm_jax.text.columns import Row

_STEPS = 4  # blocks, between looks at the clock and for a stop string that spans tokens


class Engine(Protocol):
    """Runs at most `slots` attempts at a time. An attempt's number decides its draws."""

    slots: int

    def ask(self, question: Question) -> None:
        """Drops all attempts, and reads the question."""

    def start(self, numbers: Sequence[int]) -> None: ...

    def fork(self, parents: Mapping[int, int]) -> None:
        """Starts each key's attempt from where its running parent is."""

    def drop(self, numbers: Iterable[int]) -> None: ...

    def advance(self, steps: int, until_one_ends: bool) -> tuple[Replies, Replies]:
        """The attempts that have ended, and those that go on."""

    def resize(self, slots: int) -> None: ...

    def least_bytes(self, slots: int) -> int:
        """At most the sum of `memory` after `resize(slots)`, and cheap to ask for."""

    def memory(self) -> dict[str, int]:
        """Bytes on a device, by what holds them."""


def independent(engine: Engine, run: QuestionRun, _: Procedure) -> None:
    _keep_slots_full(engine, run, lambda: False)


def early_stop(engine: Engine, run: QuestionRun, procedure: Procedure) -> None:
    limit, certainty = run.rules.limit, procedure.certainty
    _keep_slots_full(engine, run, lambda: is_settled(run.rows, limit, certainty))


def is_settled(rows: Sequence[Row], limit: int, certainty: float) -> bool:
    """The leader cannot be caught, or is likelier than the runner-up under a uniform prior."""
    votes = collections.Counter(row["answer"] for row in rows if row["answer"] is not None)
    first, second, *_ = [*sorted(votes.values(), reverse=True), 0, 0]
    is_likelier = first > second and special.betainc(second + 1, first + 1, 0.5) >= certainty
    return bool(first - second > limit - len(rows) or is_likelier)


def _keep_slots_full(engine: Engine, run: QuestionRun, is_enough: Callable[[], bool]) -> None:
    waiting, running = range(run.rules.limit), Replies()
    while (waiting or running) and not (run.is_late or is_enough()):
        new = waiting[: engine.slots - len(running)]
        if new:
            engine.start(new)
            waiting = waiting[len(new) :]
        ended, running = engine.advance(_STEPS, until_one_ends=bool(waiting))
        run.add(ended)


def search(engine: Engine, run: QuestionRun, procedure: Procedure) -> None:
    """Every `step` blocks, the best `beam` prefixes are forked into the slots of the others.

    An attempt that ends takes its slot with it, so a search has as many leaves as it had slots.
    Searches follow each other until the attempts or the time run out.
    """
    numbers, running = itertools.count(), Replies()
    while len(run.rows) < run.rules.limit and not run.is_late:
        if not running:
            width = min(engine.slots, run.rules.limit - len(run.rows))
            engine.start(list(itertools.islice(numbers, width)))
        elif len(running) > procedure.beam:
            promise = dict(zip(running, run.promise([*running.values()]), strict=True))
            ranked = sorted(running, key=promise.__getitem__, reverse=True)
            kept, pruned = ranked[: procedure.beam], ranked[procedure.beam :]
            engine.drop(pruned)
            engine.fork({next(numbers): kept[i % len(kept)] for i in range(len(pruned))})
        ended, running = engine.advance(procedure.step, until_one_ends=False)
        run.add(ended)


STRATEGIES = {"independent": independent, "early-stop": early_stop, "search": search}
