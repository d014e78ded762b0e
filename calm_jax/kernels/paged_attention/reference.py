"""Paged attention by its definition: expand everything, then attend."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from calm_jax.kernels.paged_attention.pages import Pages, paged_length


def _expand(pages: Pages, table: Array, lengths: Array, like: Array) -> Array:
    x = pages.take(table).decode(like.dtype).reshape(len(table), -1, pages.kv_heads, like.shape[-1])
    if pages.recent is None:
        return x
    positions = jnp.arange(x.shape[1])
    recent = pages.recent[:, :, positions % pages.recent.shape[2]].swapaxes(1, 2)
    in_pages = positions < paged_length(lengths, pages.window)[:, None]
    return jnp.where(in_pages[..., None, None], x, recent)


def paged_attention(
    queries: Float[Array, "batch heads d"],
    keys: Pages,
    values: Pages,
    table: Int[Array, "batch pages"],
    lengths: Int[Array, "batch"],
) -> Float[Array, "batch heads d"]:
    k, v = (_expand(pages, table, lengths, queries) for pages in (keys, values))
    visible = jnp.arange(k.shape[1]) < lengths[:, None]
    mixed = jax.nn.dot_product_attention(queries[:, None], k, v, mask=visible[:, None, None])
    return jnp.where(lengths[:, None, None] > 0, mixed[:, 0], 0)
