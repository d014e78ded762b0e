"""Paged attention as a Pallas TPU kernel: pages are copied into VMEM, and unpacked there.

All heads of a page arrive in one copy, while the pages before it are being read. Each query is
laid in its own head's columns with zeros in the others', so one product scores all heads, whatever
their size. The MXU would load the same keys for each head on its own.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from calm_jax.kernels.paged_attention.pages import (
    PAGE,
    Pages,
    group_size,
    minimum_and_step,
    planes,
)
from calm_jax.kernels.paged_attention.softmax import MASKED, Partial

_PAGES_AT_ONCE = 4  # 128 positions, which fill the lanes of the scores


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


def _dot(a: Array, b: Array, contracted: int = 0) -> Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    dimensions = ((1,), (contracted,)), ((), ())
    return lax.dot_general(a, b, dimensions, precision, preferred_element_type=jnp.float32)


def _codes(words_ref: Array) -> Array:
    bits, columns = words_ref.shape
    position, codes = _iota((PAGE, columns), 0), jnp.zeros((PAGE, columns), jnp.int32)
    for first, width, lowest in planes(bits):
        rows = [words_ref[pl.ds(first + row, 1), :] for row in range(width)]
        words = jnp.concatenate([jnp.broadcast_to(r, (PAGE // width, columns)) for r in rows])
        shifted = lax.bitcast_convert_type(words, jnp.int32) >> (position * width & 31)
        codes |= (shifted & 2**width - 1) << lowest
    return codes.astype(jnp.float32)


def _by_position(rows: Array, columns: int, group: int) -> Array:
    """From each page's row of headers, repeated for its positions, to each number's own header.

    Products with tables of 0 and 1 move lanes in ways that nothing else on a TPU does.
    """
    lanes, groups = rows.shape[1], columns // group
    own = _iota(rows.shape, 1) & PAGE - 1 == _iota(rows.shape, 0) & PAGE - 1

    def membership(length: int, size: int) -> Array:
        offset = _iota((groups, length), 1) - size * _iota((groups, length), 0)
        return ((offset >= 0) & (offset < size)).astype(jnp.float32)

    by_group = _dot(jnp.where(own, rows, 0), membership(lanes, PAGE), 1)
    return _dot(by_group, membership(columns, group))


def _decode(refs: list[Pages], dtype: DTypeLike) -> Array:
    like = refs[0]
    if like.headers is None:
        return jnp.concatenate([page.rows[...] for page in refs]).astype(dtype)
    codes = jnp.concatenate([_codes(page.rows) for page in refs])
    rows = [jnp.broadcast_to(page.headers[...], (PAGE, like.headers.shape[1])) for page in refs]  # type: ignore[index]
    minimum, step = minimum_and_step(jnp.concatenate(rows))
    if not like.codec.by_channel:
        sizes = codes.shape[1], group_size(like.head_size)
        minimum, step = _by_position(minimum, *sizes), _by_position(step, *sizes)
    return (minimum + codes * step).astype(dtype)


def _kernel(
    _: Ref,
    lengths_ref: Ref,
    queries_ref: Ref,
    keys: list[Pages],
    values: list[Pages],
    seen: Partial,
) -> None:
    turn, length = pl.program_id(1), lengths_ref[pl.program_id(0)]
    start = turn * len(keys) * PAGE

    @pl.when(turn == 0)
    def begin() -> None:
        for ref, nothing in zip(seen, Partial.empty(queries_ref.shape), strict=True):
            ref[...] = nothing

    @pl.when(start < length)
    def read() -> None:
        queries = queries_ref[...]
        scores = _dot(queries, _decode(keys, queries.dtype), 1) * keys[0].head_size ** -0.5
        scores = jnp.where(start + _iota(scores.shape, 1) < length, scores, MASKED)
        peak = scores.max(1, keepdims=True)
        weights = jnp.exp(scores - peak)
        mixed = _dot(weights.astype(queries.dtype), _decode(values, queries.dtype))
        new = Partial(peak, weights.sum(1, keepdims=True), mixed)
        for ref, merged in zip(seen, Partial(*(r[...] for r in seen)).merge(new), strict=True):
            ref[...] = merged


def attend(
    queries: Float[Array, "batch kv_heads g d"],
    keys: Pages,
    values: Pages,
    table: Int[Array, "batch pages"],
    lengths: Int[Array, "batch"],
) -> Partial:
    batch, kv_heads, group, size = queries.shape
    table = table.clip(0, len(keys.rows) - 1)
    own_head = jnp.eye(kv_heads, dtype=bool)[:, None, :, None]
    spread = jnp.where(own_head, queries[:, :, :, None], 0).reshape(batch, kv_heads * group, -1)

    def page(
        offset: int, row: Array, turn: Array, table_ref: Ref, lengths_ref: Ref
    ) -> tuple[Array, int, int]:
        # Past its end a sequence stays on its last page, which is then not copied again.
        last = lax.div(jnp.maximum(lengths_ref[row] - 1, 0), PAGE)
        at = jnp.minimum(turn * _PAGES_AT_ONCE + offset, last)
        return table_ref[row * table.shape[1] + at], 0, 0

    def page_specs(pages: Pages) -> list[Pages]:
        places = [functools.partial(page, offset) for offset in range(_PAGES_AT_ONCE)]
        return [
            jax.tree.map(lambda x, at=at: pl.BlockSpec((None, *x.shape[1:]), at), pages)
            for at in places
        ]

    def by_row(x: Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        return pl.BlockSpec((None, *x.shape[1:]), lambda row, *_: (row, 0, 0))

    shapes = jax.eval_shape(lambda: Partial.empty(spread.shape))
    [(peak, total, mixed)] = pl.pallas_call(
        _kernel,
        out_shape=[shapes],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, pl.cdiv(table.shape[1], _PAGES_AT_ONCE)),
            in_specs=[by_row(spread), page_specs(keys), page_specs(values)],
            out_specs=[jax.tree.map(by_row, shapes)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel", "arbitrary"]),
        name="paged_attention",
    )(table.ravel(), lengths, spread, [keys] * _PAGES_AT_ONCE, [values] * _PAGES_AT_ONCE)
    mixed = jnp.where(own_head, mixed.reshape(batch, kv_heads, group, kv_heads, size), 0).sum(3)
    return Partial(*(x.reshape(batch, kv_heads, group, -1) for x in (peak, total, mixed)))
