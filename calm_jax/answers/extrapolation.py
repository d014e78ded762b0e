"""TailPass@k for a k above some questions' numbers of attempts."""

import numpy as np

from calm_jax.answers.intervals import TAILS, Estimate
from calm_jax.answers.posterior import Prior, fit_prior, predict_tail_pass
from calm_jax.answers.subsets import distinct, tail_pass_at_k

_DRAWS = 200


class Extrapolation:
    """Predicts the questions that have too few attempts, under `prior` or one fitted to the bank.

    A uniform prior would promise a weak model far too much. The intervals come from a Bayesian
    bootstrap over questions that fits the prior anew for each draw.
    """

    def __init__(
        self, correct: np.ndarray, attempts: np.ndarray, prior: Prior | None, seed: int
    ) -> None:
        (correct, attempts), kind = distinct(correct, attempts)
        questions, typical = np.bincount(kind), int(np.median(attempts[kind]))
        # As in `average`, half a question is added that is never solved, and half that always is.
        self._counts = np.r_[correct, 0, typical], np.r_[attempts, typical, typical]
        shape = _DRAWS, len(questions) + 2
        draws = np.random.default_rng(seed).standard_gamma(np.r_[questions, 0.5, 0.5], shape)
        self._weights = np.r_[[np.r_[questions, 0, 0]], draws]
        self._priors = [prior or fit_prior(*self._counts, weights) for weights in self._weights]
        self.prior = self._priors[0]

    def estimates(self, k: int) -> tuple[list[Estimate], Estimate]:
        """TailPass@k for t = 1, …, k, and Geom@k."""
        correct, attempts = self._counts
        short = attempts < k
        profiles, averages = np.empty((len(short), k)), []
        if not short.all():
            profiles[~short] = tail_pass_at_k(correct[~short], attempts[~short], k)
        for weights, prior in zip(self._weights, self._priors, strict=True):
            profiles[short] = predict_tail_pass(correct[short], attempts[short], k, prior)
            averages.append(weights @ profiles / weights.sum())
        rates = np.array(averages)
        figures = np.c_[rates, np.sqrt(rates[:, 0] * rates[:, -1])]
        bounds = np.quantile(figures[1:], TAILS, axis=0)
        *profile, geom = map(Estimate.spanning, figures[0], *bounds)
        return profile, geom
