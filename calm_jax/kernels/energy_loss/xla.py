"""The energy loss through Gram matrices, for any platform.

Samples are centred on the posterior mean, so c = x − μ meets y = σε in |c|² + |y|² − 2c·y without
losing digits to a large μ. With shared noise c·y = (cσ)·ε is one matrix product, and the targets
never exist. Sample pairs use direct differences, which stay exact however closely they huddle.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from calm_jax.kernels.energy_loss.common import GRAM_RESOLUTION, Result, slope, term_weights

# Accelerators round a product's inputs by default, which the subtraction above would magnify.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def energy_loss(
    samples: Float[Array, "n p l"],
    mean: Float[Array, "p l"],
    log_std: Float[Array, "p l"],
    noise: Float[Array, "m *p l"],
    *,
    alpha: float,
    gradients: bool,
) -> Result:
    target_weight, pair_weight = term_weights(len(samples), len(noise))
    eps = "ml" if noise.ndim == 2 else "mpl"
    centred, std = samples - mean, jnp.exp(log_std)

    norms = jnp.sum(centred**2, -1, keepdims=True) + _einsum(f"pl,{eps}->pm", std**2, noise**2)
    to_targets = norms - 2 * _einsum(f"npl,{eps}->npm", centred * std, noise)
    pull = target_weight * slope(to_targets, alpha, GRAM_RESOLUTION * norms)

    to_samples = jnp.sum((samples[:, None] - samples) ** 2, -1, keepdims=True)
    push = pair_weight * slope(to_samples, alpha)

    loss = jnp.sum(pull * to_targets, (0, 2)) - jnp.sum(push * to_samples, (0, 1, 3))
    if not gradients:
        return Result(loss)

    pulled_to = std * _einsum(f"npm,{eps}->npl", pull, noise)
    # Written out, the sum fuses; as a reduction XLA:CPU stores all n² differences, 10× slower.
    pushed = sum(push[:, k] * (samples - other) for k, other in enumerate(samples))
    d_samples = pull.sum(-1, keepdims=True) * centred - pulled_to - 2 * pushed
    spread = std**2 * _einsum(f"pm,{eps}->pl", pull.sum(0), noise**2)
    d_log_std = spread - jnp.sum(centred * pulled_to, 0)
    return Result(loss, alpha * d_samples, alpha * d_log_std)
