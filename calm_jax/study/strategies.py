"""Ways to spend a question's budget: independent attempts, stopping early, pruning and search."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol

from scipy import special

from calm_jax.answers.banks.columns import PRUNED
from calm_jax.answers.tasks.questions import Question
from calm_jax.study.pruning import Pruner, threshold_that_keeps
from calm_jax.study.question import QuestionRun, Replies, Reply
from calm_jax.study.settings import Procedure
from calm_jax.text.columns import Row

_THRESHOLD_QUESTIONS = 16  # of the tuning questions


class Engine(Protocol):
    """Runs at most `slots` attempts at a time. An attempt's number decides its draws."""

    slots: int

    @property
    def running(self) -> list[int]: ...

    def ask(self, question: Question) -> None:
        """Drops all attempts, and reads the question."""

    def start(self, numbers: Sequence[int]) -> None: ...

    def fork(self, parents: Mapping[int, int]) -> None:
        """Starts each key's attempt from where its running parent is."""

    def drop(self, numbers: Iterable[int]) -> None: ...

    def advance(self, steps: int | None, until_one_ends: bool) -> Replies:
        """The attempts that have ended. Without `steps`, it takes a few."""

    def read(self, numbers: Iterable[int]) -> Replies:
        """Running attempts, as far as they are."""

    def lowest_windows(self) -> dict[int, float]:
        """Of the running attempts that have filled a window."""

    def resize(self, slots: int) -> None: ...

    def least_bytes(self, slots: int) -> int:
        """At most the sum of `memory` after `resize(slots)`, and cheap to ask for."""

    def memory(self) -> dict[str, int]:
        """Bytes on a device, by what holds them."""


def independent(engine: Engine, run: QuestionRun, _: Procedure) -> None:
    for ended in _with_full_slots(engine, run.rules.limit):
        run.add(ended)
        if run.is_late:
            return


def early_stop(engine: Engine, run: QuestionRun, procedure: Procedure) -> None:
    for ended in _with_full_slots(engine, run.rules.limit):
        run.add(ended)
        if run.is_late or is_settled(run.rows, run.rules.limit, procedure.certainty):
            return


def is_settled(rows: Sequence[Row], limit: int, certainty: float) -> bool:
    """The leader cannot be caught, or is likelier than the runner-up under a uniform prior."""
    votes = collections.Counter(row["answer"] for row in rows if row["answer"] is not None)
    first, second, *_ = [*sorted(votes.values(), reverse=True), 0, 0]
    is_likelier = first > second and special.betainc(second + 1, first + 1, 0.5) >= certainty
    return bool(first - second > limit - len(rows) or is_likelier)


def prune(engine: Engine, run: QuestionRun, procedure: Procedure) -> None:
    pruner = Pruner(procedure, run.rules.threshold)
    for ended in _with_full_slots(engine, run.rules.limit):
        pruner.learn(ended)
        hopeless = engine.read(pruner.hopeless(engine.lowest_windows()))
        engine.drop(hopeless)
        pruned = {number: reply | {"stop_reason": PRUNED} for number, reply in hopeless.items()}
        run.add(ended | pruned)
        if run.is_late:
            return


def tune_threshold(engine: Engine, tuning: Sequence[Question], procedure: Procedure) -> float:
    """From `warmup` whole attempts at each of the first tuning questions."""
    finished: list[Reply] = []
    for question in tuning[:_THRESHOLD_QUESTIONS]:
        engine.ask(question)
        for ended in _with_full_slots(engine, procedure.warmup):
            finished += ended.values()
    return threshold_that_keeps(procedure.keep, finished)


def _with_full_slots(engine: Engine, attempts: int) -> Iterator[Replies]:
    """Those that have ended, after every few steps."""
    waiting = range(attempts)
    while waiting or engine.running:
        new = waiting[: engine.slots - len(engine.running)]
        if new:
            engine.start(new)
            waiting = waiting[len(new) :]
        yield engine.advance(None, until_one_ends=bool(waiting))


def search(engine: Engine, run: QuestionRun, procedure: Procedure) -> None:
    """Every `step` blocks, the best `beam` prefixes are forked into the slots of the others.

    An attempt that ends takes its slot with it, so a search has as many leaves as it had slots.
    Searches follow each other until the attempts or the time run out.
    """
    numbers = itertools.count()
    while len(run.rows) < run.rules.limit and not run.is_late:
        running = engine.read(engine.running)
        if not running:
            width = min(engine.slots, run.rules.limit - len(run.rows))
            engine.start(list(itertools.islice(numbers, width)))
        elif len(running) > procedure.beam:
            promise = dict(zip(running, run.promise([*running.values()]), strict=True))
            ranked = sorted(running, key=promise.__getitem__, reverse=True)
            kept, pruned = ranked[: procedure.beam], ranked[procedure.beam :]
            engine.drop(pruned)
            engine.fork({next(numbers): kept[i % len(kept)] for i in range(len(pruned))})
        run.add(engine.advance(procedure.step, until_one_ends=False))


STRATEGIES = {
    "independent": independent,
    "early-stop": early_stop,
    "prune": prune,
    "search": search,
}
