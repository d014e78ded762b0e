"""The energy loss as a Pallas TPU kernel: a block of positions stays in VMEM throughout.

Shared noise goes through the MXU as centred Gram matrices (see `xla.py`). Noise drawn per position
has no product to share, so it takes direct differences on the VPU, as the sample pairs do.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from calm_jax.kernels.energy_loss.common import GRAM_RESOLUTION, Result, slope, term_weights

_VMEM_BUDGET = 8 * 2**20  # half of the smallest default limit
_MAX_BLOCK = 256
_SUBLANES, _LANES = 8, 128

_dot = functools.partial(jnp.dot, precision=lax.Precision.HIGHEST)
_row_sum = functools.partial(jnp.sum, axis=-1, keepdims=True)


def _dot_transposed(a: Array, b: Array) -> Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), precision=lax.Precision.HIGHEST)


def _shared_targets(centred: Array, std: Array, noise_ref: Ref, alpha: float) -> tuple[Array, ...]:
    """Sums over targets y of s·d², s·(c − y) and s·(y − c)·y, for centred samples [n, p, l]."""
    n, p, size = centred.shape
    noise = noise_ref[...]
    norms = _row_sum(centred**2) + _dot_transposed(std**2, noise**2)
    products = _dot_transposed((centred * std).reshape(n * p, size), noise)
    squared = norms - 2 * products.reshape(norms.shape)
    slopes = slope(squared, alpha, GRAM_RESOLUTION * norms)
    pulled_to = std * _dot(slopes.reshape(products.shape), noise).reshape(centred.shape)
    spread = std**2 * _dot(slopes.sum(0), noise**2) - jnp.sum(centred * pulled_to, 0)
    return _row_sum(jnp.sum(slopes * squared, 0)), _row_sum(slopes) * centred - pulled_to, spread


def _direct(
    points: Array, count: int, other: Callable[[Array], Array], alpha: float
) -> tuple[Array, ...]:
    """The same three sums by direct differences, over `other(0)` … `other(count − 1)`."""

    def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        target = other(index)
        difference = points - target
        squared = _row_sum(difference**2)
        slopes = slope(squared, alpha)
        gradient = slopes * difference
        terms = jnp.sum(slopes * squared, 0), gradient, -gradient.sum(0) * target
        return jax.tree.map(jnp.add, sums, terms)

    shapes = (points.shape[1], 1), points.shape, points.shape[1:]
    return lax.fori_loop(0, count, add, tuple(jnp.zeros(s, jnp.float32) for s in shapes))


def _kernel(
    samples_ref: Ref, mean_ref: Ref, log_std_ref: Ref, noise_ref: Ref, *out_refs: Ref, alpha: float
) -> None:
    n, m = samples_ref.shape[0], noise_ref.shape[0]
    target_weight, pair_weight = term_weights(n, m)
    samples = samples_ref[...]
    centred, std = samples - mean_ref[...], jnp.exp(log_std_ref[...])
    if len(noise_ref.shape) == 2:
        attraction, pulled, spread = _shared_targets(centred, std, noise_ref, alpha)
    else:
        attraction, pulled, spread = _direct(centred, m, lambda i: std * noise_ref[i], alpha)
    repulsion, pushed, _ = _direct(samples, n, lambda i: samples_ref[i], alpha)
    results = (
        target_weight * attraction - pair_weight * repulsion,
        alpha * (target_weight * pulled - 2 * pair_weight * pushed),
        alpha * target_weight * spread,
    )
    # Without gradients there is one output, and the compiler drops the work for the others.
    for ref, result in zip(out_refs, results, strict=False):
        ref[...] = result


def _block_size(samples: Array, noise: Array) -> int:
    """The most positions whose double buffers and temporaries fit the budget."""
    n, positions, size = samples.shape
    width, targets = (pl.cdiv(x, _LANES) * _LANES for x in (size, len(noise)))
    for_noise = 4 * n * targets if noise.ndim == 2 else 2 * len(noise) * width
    fitting = _VMEM_BUDGET // (4 * (12 * n * width + for_noise))
    block = min(fitting, _MAX_BLOCK, positions + _SUBLANES - 1)
    return max(block // _SUBLANES, 1) * _SUBLANES


def energy_loss(
    samples: Float[Array, "n p l"],
    mean: Float[Array, "p l"],
    log_std: Float[Array, "p l"],
    noise: Float[Array, "m *p l"],
    *,
    alpha: float,
    gradients: bool,
) -> Result:
    positions, block = len(mean), _block_size(samples, noise)

    # Positions never mix, so whatever pads the last block reaches no stored result.
    def by_position(x: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        *leading, _, size = x.shape
        return pl.BlockSpec((*leading, block, size), lambda i: (*[0] * len(leading), i, 0))

    whole_noise = pl.BlockSpec(noise.shape, lambda i: (0, 0))
    shapes = [(positions, 1), samples.shape, mean.shape] if gradients else [(positions, 1)]
    outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    loss, *derivatives = pl.pallas_call(
        functools.partial(_kernel, alpha=alpha),
        out_shape=outputs,
        grid=(pl.cdiv(positions, block),),
        in_specs=[
            *map(by_position, (samples, mean, log_std)),
            whole_noise if noise.ndim == 2 else by_position(noise),
        ],
        out_specs=[by_position(output) for output in outputs],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        name="energy_loss",
    )(samples, mean, log_std, noise)
    return Result(loss[:, 0], *derivatives)
