"""The Llama decoder, from input vectors to final states."""

import copy
import dataclasses
from typing import Any, Self

import chex
import jax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from calm_jax.cache import AnyCache, ExactCache
from calm_jax.config import Config, Count, Positive
from calm_jax.core.sharding import split_batch
from calm_jax.errors import InputError
from calm_jax.layers.attention import Attention
from calm_jax.layers.linear import GatedMlp
from calm_jax.layers.norms import RmsNorm


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneConfig(Config):
    """The defaults are CALM-M's."""

    layers: Count = 16
    width: Count = 1024
    feed_forward: Count = 2752
    heads: Count = 16
    kv_heads: Count | None = None  # as many as `heads`
    max_positions: Count = 2048
    rope_theta: Positive = 10_000.0
    norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            raise InputError(
                f"width ({self.width}) must split into heads ({self.heads}) of an even size."
            )
        if self.heads % self.num_kv_heads:
            raise InputError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).")

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads


class Layer(nnx.Module):
    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = RmsNorm(config.width, config.norm_eps)
        self.attention = Attention(
            config.width, config.heads, config.num_kv_heads, config.rope_theta, rngs=rngs
        )
        self.mlp_norm = RmsNorm(config.width, config.norm_eps)
        self.mlp = GatedMlp(config.width, config.feed_forward, rngs=rngs)

    def __call__(self, x: Array, cache: AnyCache | None = None) -> tuple[Array, AnyCache | None]:
        mixed, cache = self.attention(self.attention_norm(x), cache)
        x = x + mixed
        return x + self.mlp(self.mlp_norm(x)), cache


class Backbone(nnx.Module):
    """A causal Transformer over vectors.

    Its layers start out stacked along a leading axis, so that training compiles one of them and
    scans it. `unstacked` gives each its own arrays, which decoding reads without slicing.

    >>> config = BackboneConfig(layers=2, width=16, feed_forward=32, heads=2)
    >>> Backbone(config, rngs=nnx.Rngs(0))(jax.numpy.ones((1, 5, 16))).shape
    (1, 5, 16)
    """

    def __init__(self, config: BackboneConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers: Layer | nnx.List[Layer] = jax.vmap(
            lambda key: Layer(config, rngs=nnx.Rngs(key))
        )(keys)
        self.norm = RmsNorm(config.width, config.norm_eps)

    def __call__(
        self, x: Float[Array, "batch n width"], *, remat: bool = False
    ) -> Float[Array, "batch n width"]:
        """With `remat`, the backward pass keeps each layer's input and computes the rest again."""
        chex.assert_shape(x, (None, None, self.config.width))

        def apply(x: Array, layer: Layer) -> tuple[Array, Any]:
            return layer(split_batch(x))

        step = jax.checkpoint(apply) if remat else apply
        if isinstance(self.layers, Layer):
            x, _ = lax.scan(step, x, self.layers)
        else:
            for layer in self.layers:
                x, _ = step(x, layer)
        return self.norm(x)

    def extend(
        self, caches: tuple[AnyCache, ...], x: Float[Array, "batch n width"]
    ) -> tuple[Float[Array, "batch n width"], tuple[AnyCache, ...]]:
        """The states of `x` after what `caches` hold, and the caches with `x` in them."""
        extended = []
        for layer, cache in zip(self._each_layer(), caches, strict=True):
            x, new_cache = layer(x, cache)
            assert new_cache is not None
            extended.append(new_cache)
        return self.norm(x), tuple(extended)

    def empty_caches(self, batch: int, capacity: int, dtype: DTypeLike) -> tuple[ExactCache, ...]:
        config = self.config
        shape = batch, capacity, config.num_kv_heads, config.width // config.heads
        return tuple(ExactCache.empty(shape, dtype) for _ in range(config.layers))

    def unstacked(self) -> Self:
        backbone = copy.copy(self)
        backbone.layers = nnx.List(self._each_layer())
        return backbone

    def _each_layer(self) -> list[Layer]:
        if not isinstance(self.layers, Layer):
            return list(self.layers)
        return [
            jax.tree.map(lambda stack, i=i: stack[i], self.layers)
            for i in range(self.config.layers)
        ]
