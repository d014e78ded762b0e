"""Top-p by rejection, which needs neither a sort nor a search for the nucleus's edge."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax.core.random import weighted_choice

_FAILURE = 2**-24  # the most chance that no candidate is in the nucleus
_MOST_CANDIDATES = 32  # of a round


def total_weight(weights: Float[Array, "vocab"]) -> Float[Array, ""]:
    """By the rows of `weighted_choice`'s table, whose sums the compiler then takes only once."""
    side = math.isqrt(len(weights) - 1) + 1
    table = jnp.pad(weights[None], [(0, 0), (0, side**2 - len(weights))]).reshape(1, side, side)
    return lax.optimization_barrier(table.sum(-1)).sum()


def weight_above(weights: Float[Array, "vocab"], levels: Float[Array, "n"]) -> Float[Array, "n"]:
    """For each level, the sum of the weights that exceed it."""
    return jnp.where(weights > levels[:, None], weights, 0).sum(-1)


def choose_in_nucleus(
    key: PRNGKeyArray, weights: Float[Array, "vocab"], nucleus: Float[Array, ""], share: float
) -> Int[Array, ""]:
    """Draws by `weights`, among the tokens that have less weight than `nucleus` above them.

    One pass over the vocabulary tests several independent candidates, and the first that is in the
    nucleus is taken. If none is, the next round leaves out every token that is as light as they.

    Args:
        share: `nucleus` is at least this share of the total. It decides the number of candidates.
    """
    count, rounds = _plan(share)
    candidates, accepted = [], []
    for own_key in jax.random.split(key, rounds):
        tokens = weighted_choice(own_key, weights, (count,))
        levels = weights[tokens]
        is_inside = weight_above(weights, levels) < nucleus
        candidates.append(tokens)
        accepted.append(is_inside)
        weights = jnp.where(weights > jnp.where(is_inside, 0, levels).max(), weights, 0)
    return jnp.concatenate(candidates)[jnp.concatenate(accepted).argmax()]


def _plan(share: float) -> tuple[int, int]:
    """The candidates of a round, and the rounds, that keep the chance of failure small.

    A round of n leaves at most a share B of the weight, where B is the least of n uniform numbers.
    Markov's inequality on B⁸, whose mean is 1 / C(n + 8, 8), bounds the rounds.
    """
    count = math.ceil(math.log(_FAILURE) / math.log1p(-share))
    if count <= _MOST_CANDIDATES:
        return count, 1
    gain = math.log(math.comb(_MOST_CANDIDATES + 8, 8))
    return _MOST_CANDIDATES, math.ceil(-(math.log(_FAILURE) + 8 * math.log(share)) / gain)
