"""Averages over questions, with 95% intervals for what new questions of the same kind would give.

The unit is the question, or a group of related ones, since attempts at one question are alike.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from calm_jax.errors import InputError

TAILS = (0.025, 0.975)
Z = float(special.ndtri(TAILS[1]))

_DRAWS, _DRAWS_AT_ONCE = 4000, 200


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def spanning(cls, value: float, *bounds: float) -> "Estimate":
        return cls(float(value), float(min(value, *bounds)), float(max(value, *bounds)))


# Figures under their JSON keys. Which keys there are depends on a bank's columns. Its leaves are
# `Estimate`s, counts and names.
FigureTree = dict[str, Any]


def average(
    values: ArrayLike, groups: ArrayLike | None = None, *, weights: ArrayLike | None = None
) -> Estimate:
    """The mean of a rate for each question. Questions with one label in `groups` count as one.

    The interval is the Bayesian bootstrap's, with half a question added at 0 and at 1, through the
    Beta distribution with its mean and variance. For right-or-wrong values that is Jeffreys's.
    With `weights`, the questions count as many as Kish's effective number.

    >>> round(average([0] * 20).high, 3)
    0.117
    """
    values = _rates(values)
    sizes, sums = _by_group(groups, values)
    count, size = float(len(sizes)), sizes.mean()
    if weights is not None:
        weights = _weights(weights, values)
        _, sizes, sums = _by_group(groups, weights, weights * values)
        size = sizes @ sizes / sizes.sum()
        count = sizes.sum() / size
    mean = (sums.sum() / size + 0.5) / (count + 1)
    squares = np.sum((sums - sizes * mean) ** 2) / size**2 + (mean**2 + (1 - mean) ** 2) / 2
    shape = beta_shape(mean, squares / ((count + 1) * (count + 2)))
    return Estimate.spanning(
        np.average(values, weights=weights), *special.betaincinv(*shape, TAILS)
    )


def paired_difference(
    first: ArrayLike,
    second: ArrayLike,
    groups: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
) -> Estimate:
    """The mean of `first` less `second`, two rates for each of the same questions."""
    first, second = _rates(first), _rates(second)
    if first.shape != second.shape:
        raise InputError(f"Pairs need equal lengths, not {len(first)} and {len(second)}.")
    weights = None if weights is None else _weights(weights, first)
    _, low, high = average((first - second + 1) / 2, groups, weights=weights)
    return Estimate.spanning(np.average(first - second, weights=weights), 2 * low - 1, 2 * high - 1)


def decide(difference: Estimate, tolerance: float) -> str:
    """One of "better", "worse" and "equivalent" if the whole interval says so, or "undecided"."""
    if difference.low > tolerance:
        return "better"
    if difference.high < -tolerance:
        return "worse"
    within = -tolerance <= difference.low and difference.high <= tolerance
    return "equivalent" if within else "undecided"


def geometric_mean(first: ArrayLike, second: ArrayLike, groups: ArrayLike | None) -> Estimate:
    """The geometric mean of two averages, with the bootstrap of `average` carried out by draws."""
    first, second = _rates(first), _rates(second)
    sizes, *sums = _by_group(groups, first, second)
    kinds, counts = np.unique(np.c_[sizes, *sums] / sizes.mean(), axis=0, return_counts=True)
    kinds, counts = np.r_[kinds, [[1, 0, 0], [1, 1, 1]]], np.r_[counts, 0.5, 0.5]
    rng = np.random.default_rng(0)
    shape = _DRAWS_AT_ONCE, len(counts)
    draws = [rng.standard_gamma(counts, shape) @ kinds for _ in range(_DRAWS // _DRAWS_AT_ONCE)]
    size, a, b = np.concatenate(draws).T
    bounds = np.quantile(np.sqrt(a * b) / size, TAILS)
    return Estimate.spanning(np.sqrt(first.mean() * second.mean()), *bounds)


def percentile(values: np.ndarray, percent: float) -> Estimate:
    """The interval runs between two of the values, so it is too short where they are too few."""
    ordered, count = np.sort(values), len(values)
    below = special.bdtr(np.arange(count + 1), count, percent / 100)
    low, high = (np.searchsorted(below, TAILS) - [1, 0]).clip(0, count - 1)
    return Estimate.spanning(np.percentile(ordered, percent), ordered[low], ordered[high])


def beta_shape(mean: float, variance: float) -> tuple[float, float]:
    """The parameters of the Beta distribution with these moments."""
    total = max(mean * (1 - mean) / variance - 1, 1e-3)
    return mean * total, (1 - mean) * total


def _rates(values: ArrayLike) -> np.ndarray:
    values = np.asarray(values, float)
    if values.ndim != 1 or not values.size or not np.all(np.abs(values - 0.5) <= 0.5 + 1e-9):
        raise InputError("Give one rate from 0 to 1 for each question, and at least one question.")
    return np.clip(values, 0, 1)


def _weights(weights: ArrayLike, values: np.ndarray) -> np.ndarray:
    weights = np.asarray(weights, float)
    if weights.shape != values.shape or weights.min() < 0 or not 0 < weights.sum() < np.inf:
        raise InputError("Give each question a weight of 0 or more, and one of them more than 0.")
    return weights / weights.sum()


def _by_group(groups: ArrayLike | None, *columns: np.ndarray) -> list[np.ndarray]:
    """Each group's size, and its sum of each column."""
    if groups is None:
        return [np.ones(len(columns[0])), *columns]
    if np.shape(groups) != columns[0].shape:
        raise InputError("Give one group for each question.")
    codes = np.unique(groups, return_inverse=True)[1]
    return [np.bincount(codes), *(np.bincount(codes, column) for column in columns)]
