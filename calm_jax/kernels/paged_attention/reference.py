"""Paged attention by its definition: expand everything, then attend."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from calm_jax.kernels.paged_attention.pages import Pages, paged_length


def _expand(pages: Pages, table: Array, lengths: Array, like: Array) -> Array:
    def read(pool: Pages, ids: Array) -> Array:
        return (
            pool.take(ids).decode(like.dtype).reshape(len(ids), -1, pool.kv_heads, like.shape[-1])
        )

    x = read(pages, table)
    if pages.ring is None:
        return x
    positions, ring = jnp.arange(x.shape[1]), read(pages.window_pool, pages.ring)
    in_pages = positions < paged_length(lengths, pages.window)[:, None]
    return jnp.where(in_pages[..., None, None], x, ring[:, positions % ring.shape[1]])


def paged_attention(
    queries: Float[Array, "batch heads d"],
    keys: Pages,
    values: Pages,
    table: Int[Array, "batch pages"],
    lengths: Int[Array, "batch"],
) -> Float[Array, "batch heads d"]:
    wide = queries.astype(jnp.promote_types(queries.dtype, jnp.float32))
    k, v = (_expand(pages, table, lengths, wide) for pages in (keys, values))
    visible = jnp.arange(k.shape[1]) < lengths[:, None]
    mixed = jax.nn.dot_product_attention(wide[:, None], k, v, mask=visible[:, None, None])
    return jnp.where(lengths[:, None, None] > 0, mixed[:, 0], 0).astype(queries.dtype)
