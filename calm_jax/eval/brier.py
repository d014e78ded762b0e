"""Brier scores from samples alone, and BrierLM."""

import math
import warnings
from collections.abc import Iterable

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from calm_jax.errors import InputError

ORDERS = 4


def scored_tokens(block_size: int) -> int:
    """How many are drawn after each prefix: a whole block, and at least four."""
    return max(block_size, ORDERS)


def brier(
    samples: Int[Array, "s *positions n"], targets: Int[Array, "*positions n"]
) -> Float[Array, "*positions n"]:
    """Unbiased estimates of 2P(y) − Σₓ P(x)² for the first 1, 2, … n tokens of a continuation.

    The estimate is 2·(share of samples equal to y) − (share of pairs of samples that are equal),
    from S ≥ 2 independent samples.

    >>> brier(jnp.array([[7, 1], [7, 2]]), jnp.array([7, 1])).tolist()
    [1.0, 1.0]
    """
    accuracy, collision = match_rates(samples, targets)
    return 2 * accuracy - collision


def match_rates(
    samples: Int[Array, "s *positions n"], targets: Int[Array, "*positions n"]
) -> tuple[Float[Array, "*positions n"], Float[Array, "*positions n"]]:
    """The two shares in `brier`: the accuracy and the collision rate."""
    chex.assert_shape(samples, (None, *targets.shape))
    count = len(samples)
    if count < 2:
        raise InputError(f"A Brier score needs at least 2 samples, not {count}.")
    hits: Array | bool = True
    collisions: Array | bool = True
    accuracy, collision = [], []
    for i in range(targets.shape[-1]):
        token = jnp.asarray(samples[..., i])
        hits &= token == targets[..., i]
        collisions &= token[:, None] == token
        accuracy.append(jnp.mean(hits, 0))
        collision.append((jnp.sum(collisions, (0, 1)) - count) / (count * (count - 1)))
    return jnp.stack(accuracy, -1), jnp.stack(collision, -1)


def brier_lm(scores: Iterable[float]) -> float:
    """100 times the geometric mean of Brier-1 to Brier-4, each given as a rate and not in percent.

    A component that is not positive makes it 0, with a warning that names the component.

    >>> round(brier_lm([0.16, 0.04, 0.04, 0.01]), 6)
    4.0
    """
    rates = [float(score) for score in scores]
    if len(rates) != ORDERS or not all(abs(rate) <= 1 for rate in rates):
        raise InputError(f"BrierLM needs {ORDERS} Brier scores between -1 and 1, not {rates}.")
    low = [f"Brier-{n}" for n, rate in enumerate(rates, 1) if rate <= 0]
    if low:
        warnings.warn(
            f"BrierLM is 0, since these are not positive: {', '.join(low)}.", stacklevel=2
        )
        return 0.0
    return 100 * math.prod(rates) ** (1 / ORDERS)
