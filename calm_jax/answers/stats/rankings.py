"""Rankings of several systems, from [systems, questions, attempts] verdicts.

scorio fits them, with a standard normal prior. Strengths are in log-odds about the systems' mean.
Their intervals are sandwich estimates over questions, which hold even if the model does not fit.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from calm_jax.answers.stats.intervals import Estimate, Z
from calm_jax.errors import InputError

_SUBSETS = 256
_Fit = TypeVar("_Fit")


def bradley_terry(correct: ArrayLike, groups: ArrayLike | None = None) -> list[Estimate]:
    """Strengths that explain the wins: attempts that one system gets right and another wrong."""
    from scorio import rank  # slow to import

    correct = _verdicts(correct)
    strengths = np.log(_fit(rank.bradley_terry_map, correct, return_scores=True)[1])
    chance = special.expit(strengths[:, None] - strengths)
    games, residuals = [], []
    for system, chances in zip(correct, chance, strict=True):
        played = np.sum(system != correct, 2)
        games.append(played.sum(1))
        residuals.append(np.sum(system > correct, (0, 2)) - chances @ played)
    return _sandwich(strengths, np.array(games) * chance * chance.T, np.array(residuals), groups)


def rasch(correct: ArrayLike, groups: ArrayLike | None = None) -> list[Estimate]:
    """Abilities, fitted along with each question's difficulty.

    A question that every attempt gets right, or none does, says nothing of them and is left out.
    """
    from scorio import rank  # slow to import

    correct = _verdicts(correct)
    systems, _, attempts = correct.shape
    telling = np.ptp(correct, axis=(0, 2)) > 0
    abilities, coupling = np.zeros(systems), np.zeros((systems, systems))
    residuals = np.zeros(correct.shape[:2])
    if telling.any():
        _, abilities, items = _fit(rank.rasch_map, correct[:, telling], return_item_params=True)
        chance = special.expit(abilities[:, None] - items["difficulty"])
        variance = attempts * chance * (1 - chance)
        coupling = variance @ (variance / variance.sum(0)).T
        residuals[:, telling] = correct[:, telling].sum(2) - attempts * chance
    # A difficulty fitted to only L verdicts spreads the abilities by L / (L − 1), however many
    # questions there are (Wright and Douglas, 1977).
    shrink = 1 - 1 / (systems * attempts)
    joint = np.array(_sandwich(abilities, coupling, residuals, groups))
    return [Estimate.spanning(*one) for one in shrink * joint]


def rank_stability(correct: ArrayLike, k: int, *, seed: int = 0) -> float:
    """Kendall's τ-b between the ranking by accuracy from `k` attempts, and that from all of them.

    It is a mean over the subsets of the attempts, or over 256 that `seed` draws if there are more.
    A ranking in which all systems tie counts as 0.

    >>> rank_stability([[[1, 1]], [[1, 0]], [[0, 0]]], k=2)
    1.0
    """
    from scorio.utils import compare_rankings  # slow to import

    totals, rng = _verdicts(correct).sum(1, dtype=int), np.random.default_rng(seed)
    attempts = totals.shape[1]
    if not 1 <= k <= attempts:
        raise InputError(f"k must be from 1 to the {attempts} attempts, not {k}.")
    subsets: Iterable[Iterable[int]] = itertools.combinations(range(attempts), k)
    if math.comb(attempts, k) > _SUBSETS:
        subsets = (rng.choice(attempts, k, replace=False) for _ in range(_SUBSETS))
    whole, parts = totals.sum(1), (totals[:, list(subset)].sum(1) for subset in subsets)
    taus = [
        compare_rankings(part, whole, "kendall")[0] if np.ptp(part) and np.ptp(whole) else 0
        for part in parts
    ]
    return float(np.mean(taus))


def _fit(fit: Callable[..., _Fit], correct: np.ndarray, **options: bool) -> _Fit:
    """scorio raises when rounding stalls its line search, which a nudge to the prior gets past."""
    for nudge in range(8):
        with contextlib.suppress(RuntimeError):
            return fit(correct, prior=1 + nudge * 1e-6, **options)
    return fit(correct, prior=1 - 1e-6, **options)


def _verdicts(correct: ArrayLike) -> np.ndarray:
    correct = np.asarray(correct)
    if correct.ndim != 3 or len(correct) < 2 or not correct.size or np.any(correct**2 != correct):
        raise InputError("Give [systems, questions, attempts] flags for two or more systems.")
    return correct.astype(np.int8)


def _sandwich(
    strengths: np.ndarray, coupling: np.ndarray, residuals: np.ndarray, groups: ArrayLike | None
) -> list[Estimate]:
    """`coupling` is the information between two systems, and `residuals` each question's slope."""
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1]
        residuals = np.array([np.bincount(codes, row) for row in residuals])
    prior = np.eye(len(strengths))
    inverse = np.linalg.inv(np.diag(coupling.sum(1)) - coupling + prior)
    response = inverse - inverse.mean(0)
    errors = np.sqrt(np.diag(response @ (residuals @ residuals.T + prior) @ response.T))
    centred = strengths - strengths.mean()
    return list(map(Estimate.spanning, centred, centred - Z * errors, centred + Z * errors))
