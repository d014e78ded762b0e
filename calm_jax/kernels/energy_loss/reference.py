"""The energy loss as the paper writes it. Slow, and the measure of every other form."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def energy_loss(
    samples: Float[Array, "n p l"],
    mean: Float[Array, "p l"],
    log_std: Float[Array, "p l"],
    noise: Float[Array, "m *p l"],
    alpha: float,
) -> Float[Array, "p"]:
    def distances(a: Array, b: Array) -> Array:
        squared = jnp.sum((a[:, None] - b[None]) ** 2, axis=-1)
        # The inner `where` keeps the gradient of a zero distance at 0 instead of NaN.
        return jnp.where(squared == 0, 0, jnp.where(squared == 0, 1, squared) ** (alpha / 2))

    n = len(samples)
    targets = mean + jnp.exp(log_std) * (noise[:, None] if noise.ndim == 2 else noise)
    attraction = distances(samples, targets).mean((0, 1))
    repulsion = distances(samples, samples).sum((0, 1)) / (n * (n - 1))
    return 2 * attraction - repulsion
