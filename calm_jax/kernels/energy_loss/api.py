"""Checks the arguments, chooses an implementation, and gives it its derivative."""

import functools
import importlib
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, PyTree

from calm_jax.core.sharding import map_shards
from calm_jax.errors import InputError
from calm_jax.kernels import trials
from calm_jax.kernels.dispatch import Operation
from calm_jax.kernels.energy_loss import reference, xla
from calm_jax.kernels.energy_loss.common import Result

Implementation = Literal["reference", "xla", "tpu", "gpu"]


def energy_loss(
    samples: Float[Array, "n *positions l"],
    mean: Float[Array, "*positions l"],
    log_std: Float[Array, "*positions l"],
    noise: Float[Array, "m *positions l"] | Float[Array, "m l"],
    alpha: float = 1.0,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "*positions"]:
    """The negative energy score of `samples` against a diagonal Gaussian, at each position.

    With the targets yₘ = mean + exp(log_std)·noiseₘ,

        loss = 2/(NM) Σₙₘ |xₙ − yₘ|^α − 1/(N(N−1)) Σₙₖ |xₙ − xₖ|^α.

    It is computed in float32, and the gradient of a zero distance is 0.

    >>> samples = jnp.array([[3.0], [-1.0]])
    >>> round(float(energy_loss(samples, jnp.zeros(1), jnp.zeros(1), jnp.array([[5.0]]))), 3)
    4.0

    Args:
        samples: N ≥ 2 draws from the model.
        mean: The posterior's mean.
        log_std: The logarithm of its standard deviation.
        noise: M standard normal draws. One set shared by all positions leaves each position's
            estimate unbiased, and is far cheaper than a set for each.
        alpha: The exponent, a Python number in (0, 2]. The score is strictly proper below 2.
        implementation: By default the best for the platform. One that is named runs or fails.
    """
    *positions, size = mean.shape
    chex.assert_equal_shape([mean, log_std])
    chex.assert_shape(samples, (None, *mean.shape))
    chex.assert_shape(noise, (None, size) if noise.ndim == 2 else (None, *mean.shape))
    if len(samples) < 2 or len(noise) < 1:
        raise InputError(
            f"The energy loss needs at least 2 samples and 1 noise vector, not {len(samples)} "
            f"and {len(noise)}."
        )
    if not 0 < alpha <= 2:
        raise InputError(f"alpha must be above 0 and at most 2, not {alpha}.")
    implementation = ENERGY_LOSS.choose(implementation, latent_size=size)

    samples = samples.reshape(len(samples), -1, size)
    noise = noise if noise.ndim == 2 else noise.reshape(len(noise), -1, size)
    flat = samples, mean.reshape(-1, size), log_std.reshape(-1, size), noise
    samples, mean, log_std, noise = (jnp.asarray(x, jnp.float32) for x in flat)
    if implementation == "reference":
        return reference.energy_loss(samples, mean, log_std, noise, alpha).reshape(positions)
    return _tuned(implementation, float(alpha), samples, mean, log_std, noise).reshape(positions)


def _run(implementation: str, alpha: float, arrays: tuple[Array, ...], gradients: bool) -> Result:
    # Imported late, since loading Pallas takes longer than many a CPU job.
    module = importlib.import_module(f"{__package__}.{implementation}")
    kernel = functools.partial(module.energy_loss, alpha=alpha, gradients=gradients)
    stack, single = (None, "batch", None), ("batch", None)
    axes = stack, single, single, (None, None) if arrays[3].ndim == 2 else stack
    out_axes: PyTree = [("batch",), stack, single] if gradients else [("batch",)]
    return map_shards(kernel, arrays, axes, Result(*out_axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _tuned(implementation: str, alpha: float, *arrays: Array) -> Array:
    return _run(implementation, alpha, arrays, gradients=False).loss


@functools.partial(_tuned.defjvp, symbolic_zeros=True)
def _tuned_jvp(
    implementation: str,
    alpha: float,
    arrays: tuple[Array, ...],
    tangents: tuple[Array | SymbolicZero, ...],
) -> tuple[Array, Array]:
    """Each position's loss is a scalar, so one kernel pass holds its whole derivative."""
    loss, d_samples, d_log_std = _run(implementation, alpha, arrays, gradients=True)
    assert d_samples is not None
    samples, mean, log_std, noise = arrays

    def noise_term(tangent: Array) -> Array:
        # Training never needs this one, so no kernel spends registers on it.
        def of_noise(noise: Array) -> Array:
            return xla.energy_loss(samples, mean, log_std, noise, alpha=alpha, gradients=False).loss

        return jax.jvp(of_noise, (noise,), (tangent,))[1]

    terms = (
        lambda tangent: jnp.sum(d_samples * tangent, (0, 2)),
        # Moving the mean and all samples together changes nothing.
        lambda tangent: jnp.sum(-d_samples.sum(0) * tangent, -1),
        lambda tangent: jnp.sum(d_log_std * tangent, -1),
        noise_term,
    )
    moved = [
        term(tangent)
        for term, tangent in zip(terms, tangents, strict=True)
        if not isinstance(tangent, SymbolicZero)
    ]
    return loss, functools.reduce(jnp.add, moved)


def _trial(latent_size: int) -> trials.Job:
    shape = trials.size(256, 8192), latent_size
    arguments = (
        trials.normal(0, (8, *shape)),
        trials.normal(1, shape),
        trials.normal(2, shape) / 4 - 1,
    )

    def run(implementation: Implementation, noise: Array, *arrays: Array) -> PyTree:
        def total(samples: Array, mean: Array, log_std: Array) -> tuple[Array, Array]:
            losses = energy_loss(samples, mean, log_std, noise, implementation=implementation)
            return losses.sum(), losses

        return jax.grad(total, (0, 1, 2), has_aux=True)(*arrays)

    return run, (trials.normal(3, (100, latent_size)), *arguments)


ENERGY_LOSS: Operation[Implementation] = Operation("energy_loss", get_args(Implementation), _trial)
