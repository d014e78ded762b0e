"""Causal attention with grouped KV heads and a rotary embedding."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from calm_jax.cache import AnyCache
from calm_jax.core.mesh import cuda_generation, target_device
from calm_jax.kernels.attention import causal_attention
from calm_jax.layers.linear import FAN_IN, FAN_OUT, Linear
from calm_jax.layers.norms import RmsNorm
from calm_jax.layers.shape import BackboneShape


def frequencies(config: BackboneShape) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next."""
    half = config.channels // 2
    speeds = config.rope_theta ** -(np.arange(half) / half)
    scaling, yarn = config.rope_scaling, config.yarn
    if scaling:
        turns = scaling.original_positions * speeds / (2 * np.pi)
        speeds *= np.interp(turns, [scaling.low_turns, scaling.high_turns], [1 / scaling.factor, 1])
    if yarn:
        turns = np.array([yarn.high_turns, yarn.low_turns])
        first, last = (
            half * np.log(yarn.original_positions / (2 * np.pi * turns)) / np.log(config.rope_theta)
        )
        first, last = (np.floor(first), np.ceil(last)) if yarn.whole_channels else (first, last)
        blend = [max(first, 0), min(last, config.channels - 1) + 1e-9]
        speeds *= np.interp(np.arange(half), blend, [1, 1 / yarn.factor])
    return speeds.astype(np.float32)


def rotate(
    x: Float[Array, "batch n heads d"], positions: Int[Array, "#batch n"], speeds: np.ndarray
) -> Float[Array, "batch n heads d"]:
    """The rotary embedding, pairing channel j with j + d/2 as Hugging Face's Llama does."""
    angles = positions[..., None, None] * speeds
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    # XLA:CPU would compute these again for each head, unless they are joined first.
    along, across = jnp.concatenate([cos, cos], -1), jnp.concatenate([-sin, sin], -1)
    return (x * along + jnp.roll(x, x.shape[-1] // 2, -1) * across).astype(x.dtype)


def _unfused(x: Float[Array, "batch n features"]) -> Array:
    """XLA:GPU would fuse the heads' transpose into a product, and then fail to tile that."""
    if x.shape[1] == 1 or not cuda_generation(target_device()):
        return x
    return jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1])).reshape(x.shape)


class Attention(nnx.Module):
    """Causal self-attention, with or without a cache of any format.

    `attention(x, cache)` gives the result and the cache with `x` in it. `x` is [batch, n, width].
    """

    def __init__(self, config: BackboneShape, *, rngs: nnx.Rngs) -> None:
        def projection(heads: int) -> Linear:
            outputs = heads * config.channels
            return Linear(config.width, outputs, FAN_OUT, bias=config.qkv_bias, rngs=rngs)

        self.config = config
        self.queries = projection(config.heads)
        self.keys = projection(config.num_kv_heads)
        self.values = projection(config.num_kv_heads)
        inner = config.heads * config.channels
        self.out = Linear(inner, config.width, FAN_IN, bias=config.out_bias, rngs=rngs)
        if config.qk_norm:
            self.query_norm = RmsNorm(config.channels, config.norm_eps)
            self.key_norm = RmsNorm(config.channels, config.norm_eps)

    def __call__(
        self, x: Float[Array, "batch n width"], cache: AnyCache | None = None
    ) -> tuple[Float[Array, "batch n width"], AnyCache | None]:
        batch, n, _ = x.shape
        q, k, v = (
            _unfused(project(x)).reshape(batch, n, -1, self.config.channels)
            for project in (self.queries, self.keys, self.values)
        )
        if self.config.qk_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        positions = jnp.arange(n)[None] if cache is None else cache.positions(n)
        q, k = (rotate(y, positions, frequencies(self.config)) for y in (q, k))
        yarn = self.config.yarn
        if yarn:  # the queries also take the keys' share
            q *= (yarn.attention_factor or yarn.sharpening(yarn.factor)) ** 2
        if cache is None:
            mixed = causal_attention(q, k, v)
        else:
            cache = cache.append(k, v)
            mixed = cache.attend(q)
        return self.out(_unfused(mixed.reshape(batch, n, -1))), cache
