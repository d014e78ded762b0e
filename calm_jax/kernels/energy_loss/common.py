"""What the tuned forms share.

With d = |x − y| and the slope s = d^(α−2), a term of the loss is s·d² and its gradient in x is
α·s·(x − y). The loss and its gradients therefore come from one pass over the same slopes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

# A Gram distance below this share of its terms is float32 rounding error, and counts as zero.
GRAM_RESOLUTION = 1e-6


class Result(NamedTuple):
    """Each position's loss, with its gradients if they were asked for."""

    loss: Float[Array, "p"]
    d_samples: Float[Array, "n p l"] | None = None
    d_log_std: Float[Array, "p l"] | None = None


def slope(squared: Array, alpha: float, floor: Array | float = 0.0) -> Array:
    """d^(α−2) from d², and 0 where d² is at most `floor`."""
    apart = squared > floor
    safe = jnp.where(apart, squared, 1.0)
    power = lax.rsqrt(safe) if alpha == 1 else jnp.exp((alpha / 2 - 1) * jnp.log(safe))
    return jnp.where(apart, power, 0.0)


def term_weights(num_samples: int, num_targets: int) -> tuple[float, float]:
    """The loss's weight on one sample–target distance, and on one ordered pair of samples."""
    return 2 / (num_samples * num_targets), 1 / (num_samples * (num_samples - 1))
