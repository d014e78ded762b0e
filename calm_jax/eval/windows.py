"""Scores a stream of tokens window by window, with every token counted once."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from calm_jax.core.sharding import shards
from calm_jax.progress import progress

IGNORED = -1  # in place of a token that is padding, or lies past the end


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    window: int  # tokens
    samples: int = 16
    max_windows: int | None = None
    batch_size: int = 8
    seed: int = 0

    @property
    def tokens_needed(self) -> int | None:
        """Enough for `max_windows`, even if packing drops every other token."""
        return self.max_windows and 2 * (self.max_windows + 1) * self.window


def cut(stream: np.ndarray, length: int, stride: int, count: int) -> np.ndarray:
    """`count` windows of `length` tokens, `stride` apart, filled up with `IGNORED`."""
    missing = max((count - 1) * stride + length - len(stream), 0)
    padded = np.pad(stream, (0, missing), constant_values=IGNORED)
    return np.lib.stride_tricks.sliding_window_view(padded, length)[::stride][:count]


def score_windows(
    score: Callable[[np.ndarray, np.ndarray], tuple[jax.Array, jax.Array]],
    windows: np.ndarray,
    batch_size: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The sums and counts that `score(windows, their numbers)` gives for each window."""
    batch_size = min(batch_size, len(windows))
    batch_size += -batch_size % shards(jax.sharding.get_abstract_mesh(), "batch")
    results = []
    with progress("Evaluating", len(windows)) as advance:
        for first in range(0, len(windows), batch_size):
            # The last batch repeats a window, so that nothing compiles twice.
            numbers = np.minimum(np.arange(first, first + batch_size), len(windows) - 1)
            results.append(jax.device_get(score(windows[numbers], numbers)))
            advance(min(batch_size, len(windows) - first))
    sums, counts = (np.concatenate(parts)[: len(windows)] for parts in zip(*results, strict=True))
    return sums.astype(np.float64), counts.astype(np.int64)


def mean_and_stderr(sums: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The pooled mean, and its standard error with windows as the independent units."""
    total, windows = counts.sum(0), len(sums)
    mean = sums.sum(0) / total
    if windows < 2:
        return mean, None
    spread = ((sums - mean * counts) ** 2).sum(0) * windows / (windows - 1)
    return mean, np.sqrt(spread) / total
