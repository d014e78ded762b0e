"""Paged attention as a Pallas (Mosaic GPU) kernel, for Hopper and newer.

A warpgroup takes one KV head of a run of pages, and unpacks a page at a time into registers. Each
of a page's 32 positions has an online softmax of its own, so warps never wait for each other.
XLA merges those, and the runs, afterwards.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from calm_jax.kernels.paged_attention.pages import (
    PAGE,
    Pages,
    group_size,
    minimum_and_step,
    planes,
)
from calm_jax.kernels.paged_attention.softmax import MASKED, Partial

_WARPGROUPS = 1024  # enough to fill an H100's 132 cores several times
_SHORTEST_RUN = 16  # pages, so that a run reads much more than it writes
_REGISTERS = 128  # for each thread's queries and sums, which limits the query heads of a warpgroup
_LANES = 8


def _layout(size: int) -> Any:
    """Each warp holds 4 positions at a time, and eight lanes share one's channels."""
    vector = next(n for n in (4, 2, 1) if size % (_LANES * n) == 0)
    tiles = (16, _LANES * vector), (4, _LANES * vector), (vector,)
    return plgpu.Layout.TILED(
        plgpu.Tiling(tiles), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
    )


def _load(ref: Any, layout: Any) -> Array:
    whole = [()] if jax.__version_info__ < (0, 11) else []  # an index was required then
    return plgpu.load(ref, *whole, layout=layout, optimized=False)


def _spread(ref: Any, axis: int, size: int) -> Array:
    """A vector in memory, laid along `axis` of a page and repeated along the other."""
    return lax.broadcast_in_dim(_load(ref, _layout(size).reduce(1 - axis)), (PAGE, size), [axis])


def _iota(axis: int, size: int) -> Array:
    return plgpu.layout_cast(lax.broadcasted_iota(jnp.int32, (PAGE, size), axis), _layout(size))


def _decode(refs: Pages, page: Array, head: Array) -> Float[Array, "32 d"]:
    size, bits = refs.head_size, refs.codec.bits
    columns = pl.ds(head * size, size)
    if bits is None or refs.headers is None:
        return _load(refs.rows.at[page, :, columns], _layout(size)).astype(jnp.float32)
    position, parts = _iota(0, size), []
    for first, width, lowest in planes(bits):
        words = _spread(refs.rows.at[page, first, columns], 1, size)
        for row in range(1, width):
            later = _spread(refs.rows.at[page, first + row, columns], 1, size)
            words = jnp.where(position >= row * PAGE // width, later, words)
        shifted = lax.bitcast_convert_type(words, jnp.int32) >> (position * width & 31)
        parts.append((shifted & 2**width - 1) << lowest)
    if refs.codec.by_channel:
        headers = _spread(refs.headers.at[page, 0, columns], 1, size)
    else:
        group = group_size(size)
        starts = ((head * (size // group) + i) * PAGE for i in range(size // group))
        headers, *rest = (
            _spread(refs.headers.at[page, 0, pl.ds(s, PAGE)], 0, size) for s in starts
        )
        for i, later in enumerate(rest, 1):
            headers = jnp.where(_iota(1, size) >= i * group, later, headers)
    minimum, step = minimum_and_step(headers)
    return minimum + sum(parts[1:], parts[0]).astype(jnp.float32) * step


def _kernel(*refs: Any, structure: Any, at_once: int, run: int) -> None:
    *inputs, peak_ref, total_ref, mixed_ref = refs
    queries_ref, keys, values, table_ref, lengths_ref = structure.unflatten(inputs)
    _, heads, size = queries_ref.shape
    runs, teams, tile = peak_ref.shape[2], heads // at_once, lax.axis_index("tile")
    # Neighbouring blocks read the same pages, and so share the L2 cache.
    team, rest = lax.rem(tile, teams), lax.div(tile, teams)
    row, own_run = lax.div(rest, runs), lax.rem(rest, runs)
    members = [team * at_once + i for i in range(at_once)]
    head, length = lax.div(team * at_once, heads // keys.kv_heads), lengths_ref[row]
    queries = [_spread(queries_ref.at[row, member], 1, size) for member in members]
    layout = _layout(size)

    def wide(x: Array) -> Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, (PAGE, size), [0]), layout)

    def read(at: Array, seen: list[Partial]) -> list[Partial]:
        page = table_ref[row, at]
        k, v = _decode(keys, page, head), _decode(values, page, head)
        visible = jnp.max(_iota(0, size), axis=1) < length - at * PAGE

        def update(query: Array, old: Partial) -> Partial:
            scores = jnp.where(visible, jnp.sum(query * k, axis=1), MASKED)
            peak = jnp.maximum(old.peak, scores)
            kept, weights = jnp.exp(old.peak - peak), jnp.where(visible, jnp.exp(scores - peak), 0)
            return Partial(
                peak, kept * old.total + weights, wide(kept) * old.mixed + wide(weights) * v
            )

        return list(map(update, queries, seen))

    zeros = plgpu.layout_cast(jnp.zeros(PAGE, jnp.float32), layout.reduce(1))
    nothing = Partial(zeros + MASKED, zeros, wide(zeros))
    end = jnp.minimum((own_run + 1) * run, lax.div(length + PAGE - 1, PAGE))
    seen = lax.fori_loop(own_run * run, end, read, [nothing] * at_once)
    for member, (peak, total, mixed) in zip(members, seen, strict=True):
        # A warp must store whole 32-byte sectors, which its four numbers alone do not fill.
        for ref, result in (peak_ref, wide(peak)), (total_ref, wide(total)), (mixed_ref, mixed):
            ref[row, member, own_run] = result


def attend(
    queries: Float[Array, "batch kv_heads g d"],
    keys: Pages,
    values: Pages,
    table: Int[Array, "batch pages"],
    lengths: Int[Array, "batch"],
) -> Partial:
    batch, kv_heads, group, size = queries.shape
    fitting = max(_REGISTERS * _LANES // (3 * size), 1)
    at_once = max(n for n in range(1, fitting + 1) if group % n == 0)
    teams = batch * kv_heads * group // at_once
    run = max(pl.cdiv(table.shape[1] * teams, _WARPGROUPS), _SHORTEST_RUN)
    runs = pl.cdiv(table.shape[1], run)
    scaled = queries.astype(jnp.float32).reshape(batch, -1, size) * size**-0.5
    inputs, structure = jax.tree.flatten((scaled, keys, values, table, lengths))
    results = plgpu.kernel(
        functools.partial(_kernel, structure=structure, at_once=at_once, run=run),
        out_type=[jax.ShapeDtypeStruct((*scaled.shape[:2], runs, PAGE, size), jnp.float32)] * 3,
        grid=(teams * runs,),
        grid_names=("tile",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )(*inputs)
    peaks, totals, mixed = (x.reshape(batch, kv_heads, group, -1, size) for x in results)
    peak = peaks[..., :1].max(3)
    shares = jnp.exp(peaks[..., :1] - peak[..., None])
    return Partial(peak, (shares * totals[..., :1]).sum(3), (shares * mixed).sum(3))
