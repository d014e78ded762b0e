"""One system's attempts, as arrays."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from calm_jax.text.columns import Row

NO_ANSWER = -1


@dataclasses.dataclass(frozen=True)
class Attempts:
    """The attempts at a question lie together, in order, and the questions are sorted by id."""

    # For each question. A tag that is not given is "".
    ids: list[str]
    golds: list[str]
    domains: list[str]
    pair_ids: list[str]
    counts: np.ndarray
    # For each attempt.
    correct: np.ndarray  # booleans, or scores from 0 to 1 if any lies between
    answered: np.ndarray  # not truncated, pruned or unreadable
    answers: np.ndarray | None  # places in `answer_names`, or NO_ANSWER
    categories: np.ndarray | None  # places in `category_names`
    benign: np.ndarray | None
    numbers: dict[str, np.ndarray]  # signals and costs, with NaN where a row has none

    answer_names: list[str]
    category_names: list[str]
    independent: bool
    texts: list[tuple[str, list[str]]] | None  # each question with its attempts, if asked for
    truncated: int = 0
    pruned: np.ndarray | None = None  # for each attempt, if any is
    missing: int = 0  # questions that were asked, and have no attempt
    lost: int = 0  # attempts that failed or were never scored, and are in no count
    unreadable_golds: int = 0  # questions that are left out for that
    regraded: dict[str, int] | None = None  # how a grader's verdicts differ from the rows' own
    rows: list[Row] | None = None  # as they were read, if asked for

    @property
    def unpruned(self) -> np.ndarray:
        return np.ones(len(self.correct), bool) if self.pruned is None else ~self.pruned

    @property
    def has_partial_scores(self) -> bool:
        return self.correct.dtype != bool

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def groups(self) -> np.ndarray:
        """A number for each question, which those that state one problem share."""
        first: dict[str, int] = {}
        places = [first.setdefault(p, i) if p else i for i, p in enumerate(self.pair_ids)]
        return np.unique(places, return_inverse=True)[1]

    @functools.cached_property
    def successes(self) -> np.ndarray:
        return self.total(self.correct)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sums a value of each attempt over each question."""
        return np.add.reduceat(values * 1, self.starts)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Gives each attempt its question's value."""
        return np.repeat(values, self.counts)

    def rectangles(self) -> Iterator[np.ndarray]:
        """For each number of attempts, the [questions, attempts] places of those that have it."""
        for count in np.unique(self.counts):
            yield self.starts[self.counts == count, None] + np.arange(count)
