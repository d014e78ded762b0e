"""An attempt's confidence over windows of its tokens, after DeepConf (arXiv:2508.15260)."""

import numpy as np
from jaxtyping import Float

from calm_jax.answers.banks.columns import LOWEST_WINDOW, TAIL

WINDOW = 64  # tokens


def window_signals(confidences: Float[np.ndarray, "tokens"], window: int) -> dict[str, float]:
    """The lowest mean of `window` tokens in a row, and the last. A shorter attempt is one window.

    >>> window_signals(np.array([0, -4, -2, 0, -1]), window=2)
    {'lowest_window': -3.0, 'tail': -0.5}
    """
    window = min(window, len(confidences))
    sums = np.cumsum(np.append(0, confidences), dtype=float)
    means = (sums[window:] - sums[:-window]) / window
    return {LOWEST_WINDOW: float(means.min()), TAIL: float(means[-1])}
