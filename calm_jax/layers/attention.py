"""Causal attention with grouped KV heads and a rotary embedding."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from calm_jax.cache import AnyCache
from calm_jax.kernels.attention import causal_attention
from calm_jax.layers.linear import FAN_IN, FAN_OUT, Linear


def rotate(
    x: Float[Array, "batch n heads d"], positions: Int[Array, "#batch n"], theta: float
) -> Float[Array, "batch n heads d"]:
    """The rotary embedding, pairing channel j with j + d/2 as Hugging Face's Llama does."""
    half = x.shape[-1] // 2
    angles = positions[..., None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(
        x.dtype
    )


class Attention(nnx.Module):
    def __init__(
        self, width: int, heads: int, kv_heads: int, rope_theta: float, *, rngs: nnx.Rngs
    ) -> None:
        self.head_size = width // heads
        self.rope_theta = rope_theta
        self.queries = Linear(width, width, FAN_OUT, bias=False, rngs=rngs)
        self.keys = Linear(width, kv_heads * self.head_size, FAN_OUT, bias=False, rngs=rngs)
        self.values = Linear(width, kv_heads * self.head_size, FAN_OUT, bias=False, rngs=rngs)
        self.out = Linear(width, width, FAN_IN, bias=False, rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch n width"], cache: AnyCache | None = None
    ) -> tuple[Float[Array, "batch n width"], AnyCache | None]:
        batch, n, _ = x.shape
        q, k, v = (
            project(x).reshape(batch, n, -1, self.head_size)
            for project in (self.queries, self.keys, self.values)
        )
        positions = jnp.arange(n)[None] if cache is None else cache.positions(n)
        q, k = (rotate(y, positions, self.rope_theta) for y in (q, k))
        if cache is None:
            mixed = causal_attention(q, k, v)
        else:
            cache = cache.append(k, v)
            mixed = cache.attend(q)
        return self.out(mixed.reshape(batch, n, -1)), cache
