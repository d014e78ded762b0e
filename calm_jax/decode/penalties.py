"""Penalties on the tokens that a sequence already has, as vLLM defines them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

Seen = UInt8[Array, "vocab"]  # for each token: 0, or where the sequence has it

_IN_PROMPT, _DRAWN = 1, 2


def seen_in(prompt: Sequence[int], drawn: Sequence[int], vocab_size: int) -> np.ndarray:
    seen = np.zeros(vocab_size, np.uint8)
    seen[list(prompt)] = _IN_PROMPT
    seen[list(drawn)] = _DRAWN
    return seen


def with_drawn(seen: Seen, tokens: Int[Array, "*k"]) -> Seen:
    return seen.at[tokens].set(_DRAWN)


def penalised(
    logits: Float[Array, "vocab"], seen: Seen, repetition: float, presence: float
) -> Float[Array, "vocab"]:
    """`repetition` scales the logit of any token so far, and `presence` lowers a drawn one's.

    >>> seen = jnp.asarray(seen_in(prompt=[0, 1], drawn=[2], vocab_size=4))
    >>> penalised(jnp.array([4.0, -4.0, 4.0, 4.0]), seen, repetition=2, presence=0.5).tolist()
    [2.0, -8.0, 1.5, 4.0]
    """
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return jnp.where(seen > 0, scaled, logits) - presence * (seen == _DRAWN)
