"""Paged attention by the C++ kernel in cpu.cc."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from calm_jax.kernels.native import library
from calm_jax.kernels.paged_attention import xla
from calm_jax.kernels.paged_attention.pages import BITS, PAGE, Pages, group_size
from calm_jax.kernels.paged_attention.softmax import Partial


@jax.custom_jvp
def attend(
    queries: Float[Array, "batch kv_heads g d"],
    keys: Pages,
    values: Pages,
    table: Int[Array, "batch pages"],
    lengths: Int[Array, "batch"],
) -> Partial:
    library.require()
    results = jax.eval_shape(lambda: Partial.empty(queries.shape))
    call = jax.ffi.ffi_call("calm_paged_attention", results, vmap_method="sequential")
    return Partial._make(
        call(
            queries.astype(jnp.float32),
            table.clip(0, len(keys.rows) - 1).astype(jnp.int32),
            lengths.astype(jnp.int32),
            *_arrays(keys, len(keys.rows), queries),
            *_arrays(values, len(keys.rows), queries),
            keys_by_channel=keys.codec.by_channel,
            values_by_channel=values.codec.by_channel,
            channels_per_header=np.int64(group_size(keys.head_size)),
        )
    )


attend.defjvp(functools.partial(jax.jvp, xla.attend))


def _arrays(pages: Pages, count: int, queries: Array) -> tuple[Array, Array]:
    """The kernel trusts their sizes."""
    _, kv_heads, _, size = queries.shape
    (bits, by_channel), columns = pages.codec, kv_heads * size
    chex.assert_shape(pages.rows, (count, bits or PAGE, columns))
    if bits not in BITS:
        chex.assert_axis_dimension(pages.rows, 1, PAGE)
        rows = pages.rows if pages.rows.itemsize == 2 else pages.rows.astype(jnp.float32)
        return rows, jnp.zeros(0, jnp.uint32)
    assert pages.headers is not None
    chex.assert_type(pages.rows, jnp.uint32)
    groups = columns if by_channel else columns // group_size(size) * PAGE
    chex.assert_shape(pages.headers, (count, 1, groups))
    return pages.rows, pages.headers
