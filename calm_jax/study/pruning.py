"""Stops the attempts whose confidence falls, after DeepConf (arXiv:2508.15260)."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from calm_jax.answers.banks.columns import LOWEST_WINDOW
from calm_jax.study.question import Replies, Reply
from calm_jax.study.settings import Procedure


def threshold_that_keeps(share: float, finished: Iterable[Reply]) -> float:
    """That `share` of these attempts, or the least more, never fell below it.

    >>> threshold_that_keeps(0.5, [{LOWEST_WINDOW: x} for x in (-1, -4, -2, -3)])
    -2.0
    """
    lowest = np.array([reply[LOWEST_WINDOW] for reply in finished], float)
    best_first = np.sort(np.nan_to_num(lowest, nan=-math.inf))[::-1]
    kept = math.ceil(round(share * len(best_first), 9))
    return float(best_first[kept - 1])


class Pruner:
    """For one question. Its first attempt is always spared, so that it gets an answer."""

    def __init__(self, procedure: Procedure, threshold: float | None) -> None:
        """Without a `threshold`, the first `warmup` attempts are spared, and then give one."""
        self._keep = procedure.keep
        self._threshold = threshold
        self._spared = procedure.warmup if threshold is None else 1
        self._first = Replies()

    def learn(self, ended: Replies) -> None:
        self._first |= {number: reply for number, reply in ended.items() if number < self._spared}
        if self._threshold is None and len(self._first) == self._spared:
            self._threshold = threshold_that_keeps(self._keep, self._first.values())

    def hopeless(self, lowest_windows: Mapping[int, float]) -> list[int]:
        """Of the running attempts."""
        if self._threshold is None:
            return []
        below = (number for number, lowest in lowest_windows.items() if lowest < self._threshold)
        return [number for number in below if number >= self._spared]
