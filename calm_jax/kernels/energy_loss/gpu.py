"""The energy loss as a Pallas (Mosaic GPU) kernel, for Hopper and newer.

A warpgroup keeps one sample of 16 positions in registers and streams the targets and the other
samples past it. Every distance is a direct float32 difference: tensor cores would round to tf32,
and the n·m·l terms are too few to repay splitting them for precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from calm_jax.kernels.energy_loss.common import Result, slope, term_weights

_ROWS, _COLUMNS = 16, 32
# Each warp holds 4 rows. Eight lanes share a row, 16 bytes at a time, so that loads coalesce and
# a row's sum takes three shuffles.
_LAYOUT = plgpu.Layout.TILED(
    plgpu.Tiling(((_ROWS, _COLUMNS), (4, _COLUMNS), (4,))),
    warp_dims=(-5,),
    lane_dims=(-3, -2),
    vector_dim=-1,
)


def _load(ref: Any, layout: Any = _LAYOUT) -> Array:
    whole = [()] if jax.__version_info__ < (0, 11) else []  # an index was required then
    return plgpu.load(ref, *whole, layout=layout, optimized=False)


def _sums(
    point: Array, count: int, other: Callable[[Array], Array], alpha: float, wanted: int
) -> tuple[Array, ...]:
    """The first `wanted` of the sums of s·d², s·(x − y) and s·(y − x)·y over y = `other(i)`."""

    def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        target = other(index)
        difference = point - target
        squared = jnp.sum(difference * difference, axis=1)
        slopes = slope(squared, alpha)
        if wanted == 1:  # JAX 0.10 finds no layout for a broadcast that nothing uses
            return (sums[0] + slopes * squared,)
        gradient = lax.broadcast_in_dim(slopes, point.shape, [0]) * difference
        terms = slopes * squared, gradient, -gradient * target
        return jax.tree.map(jnp.add, sums, terms[:wanted])

    per_row = plgpu.layout_cast(jnp.zeros(_ROWS, jnp.float32), _LAYOUT.reduce(1))
    per_entry = plgpu.layout_cast(jnp.zeros(point.shape, jnp.float32), _LAYOUT)
    return lax.fori_loop(0, count, add, (per_row, per_entry, per_entry)[:wanted])


def _kernel(
    samples_ref: Ref, mean_ref: Ref, std_ref: Ref, noise_ref: Ref, *out_refs: Ref, alpha: float
) -> None:
    n, m = samples_ref.shape[0], noise_ref.shape[0]
    target_weight, pair_weight = term_weights(n, m)
    tile = lax.axis_index("tile")
    own, rows = lax.rem(tile, n), pl.ds(lax.div(tile, n) * _ROWS, _ROWS)

    def target(index: Array) -> Array:
        if len(noise_ref.shape) == 3:
            return std * _load(noise_ref.at[index, rows])
        shared = _load(noise_ref.at[index], _LAYOUT.reduce(0))
        return std * lax.broadcast_in_dim(shared, std.shape, [1])

    def sample(index: Array) -> Array:
        return _load(samples_ref.at[index, rows])

    loss_ref, *gradient_refs = out_refs
    std, centred = _load(std_ref.at[rows]), sample(own) - _load(mean_ref.at[rows])
    attraction = _sums(centred, m, target, alpha, len(out_refs))
    repulsion = _sums(sample(own), n, sample, alpha, min(len(out_refs), 2))
    loss = target_weight * attraction[0] - pair_weight * repulsion[0]
    # A warp must store whole 32-byte sectors, which its four losses alone do not fill.
    wide = lax.broadcast_in_dim(loss, (_ROWS, _COLUMNS), [0])
    loss_ref[own, rows] = plgpu.layout_cast(wide, _LAYOUT)
    if gradient_refs:
        d_samples_ref, d_log_std_ref = gradient_refs
        d_samples = target_weight * attraction[1] - 2 * pair_weight * repulsion[1]
        d_samples_ref[own, rows] = alpha * d_samples
        d_log_std_ref[own, rows] = alpha * target_weight * attraction[2]


def energy_loss(
    samples: Float[Array, "n p l"],
    mean: Float[Array, "p l"],
    log_std: Float[Array, "p l"],
    noise: Float[Array, "m *p l"],
    *,
    alpha: float,
    gradients: bool,
) -> Result:
    n, positions, size = samples.shape

    # Zero columns add nothing to a distance, and the extra rows are cut off below.
    def pad(x: Array, by_position: bool = True) -> Array:
        rows = -positions % _ROWS if by_position else 0
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, rows), (0, -size % _COLUMNS)])

    samples = pad(samples)
    shapes = [(*samples.shape[:2], _COLUMNS)] + [samples.shape] * (2 if gradients else 0)
    loss, *derivatives = plgpu.kernel(
        functools.partial(_kernel, alpha=alpha),
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        # Neighbouring blocks share their positions, and so their reads of the L2 cache.
        grid=(n * samples.shape[1] // _ROWS,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )(samples, pad(mean), pad(jnp.exp(log_std)), pad(noise, noise.ndim == 3))
    loss = loss[:, :positions, 0].sum(0)
    if not gradients:
        return Result(loss)
    d_samples, d_log_std = (d[:, :positions, :size] for d in derivatives)
    return Result(loss, d_samples, d_log_std.sum(0))
