"""The Llama decoder, from input vectors to final states."""

import abc
import copy
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import chex
import jax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from calm_jax.cache import AnyCache, Cache, ExactCache
from calm_jax.core.sharding import split_batch
from calm_jax.layers.attention import Attention
from calm_jax.layers.linear import GatedMlp
from calm_jax.layers.norms import RmsNorm
from calm_jax.layers.shape import BackboneShape

MaybeCache = TypeVar("MaybeCache", bound=Cache | None)


class Layer(nnx.Module):
    def __init__(self, config: BackboneShape, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = RmsNorm(config.width, config.norm_eps)
        self.attention = Attention(config, rngs=rngs)
        self.mlp_norm = RmsNorm(config.width, config.norm_eps)
        self.mlp = GatedMlp(config.width, config.feed_forward, bias=config.mlp_bias, rngs=rngs)

    def __call__(self, x: Array, cache: AnyCache | None = None) -> tuple[Array, AnyCache | None]:
        mixed, cache = self.attention(self.attention_norm(x), cache)
        x = x + mixed
        return x + self.mlp(self.mlp_norm(x)), cache


class BaseBackbone(nnx.Module):
    """What a model needs of its backbone. A subclass sets `config`, and implements `extend`.

    All that it remembers of earlier positions must be in the caches, one for each of
    `config.layers`. `Attention` reads and writes them.
    """

    config: BackboneShape

    @abc.abstractmethod
    def extend(
        self, caches: tuple[MaybeCache, ...], x: Float[Array, "batch n width"]
    ) -> tuple[Float[Array, "batch n width"], tuple[MaybeCache, ...]]:
        """The states of `x` after what `caches` hold, and the caches with `x` in them.

        In training, each cache is None.
        """

    def __call__(
        self, x: Float[Array, "*batch n width"], *, remat: bool = False
    ) -> Float[Array, "*batch n width"]:
        """The states of whole sequences. With `remat`, the backward pass computes them again."""
        chex.assert_shape(x, (..., None, self.config.width))
        return self._states(x.reshape(-1, *x.shape[-2:]), remat).reshape(x.shape)

    def _states(self, x: Float[Array, "batch n width"], remat: bool) -> Array:
        def run(backbone: Self, x: Array) -> Array:
            return backbone.extend((None,) * self.config.layers, x)[0]

        return (jax.checkpoint(run) if remat else run)(self, x)

    def empty_caches(self, batch: int, capacity: int, dtype: DTypeLike) -> tuple[ExactCache, ...]:
        """Exact caches with room for `capacity` positions."""
        config = self.config
        shape = batch, capacity, config.num_kv_heads, config.channels
        return tuple(ExactCache.empty(shape, dtype) for _ in range(config.layers))

    def unstacked(self) -> Self:
        """The form that decodes fastest."""
        return self


class Backbone(BaseBackbone):
    """A causal Transformer over vectors.

    Its layers start out stacked along a leading axis, so that training compiles one of them and
    scans it. `unstacked` gives each its own arrays, which decoding reads without slicing. If it
    is `offloaded`, those are in host memory, and each is fetched while the one before it runs.

    >>> config = BackboneShape(layers=2, width=16, feed_forward=32, heads=2)
    >>> Backbone(config, rngs=nnx.Rngs(0))(jax.numpy.ones((1, 5, 16))).shape
    (1, 5, 16)
    """

    def __init__(self, config: BackboneShape, *, rngs: nnx.Rngs) -> None:
        self.config, self.offloaded = config, False
        keys = jax.random.split(rngs.params(), config.layers)
        self.layers: Layer | nnx.List[Layer] = jax.vmap(
            lambda key: Layer(config, rngs=nnx.Rngs(key))
        )(keys)
        self.norm = RmsNorm(config.width, config.norm_eps)

    def _states(self, x: Float[Array, "batch n width"], remat: bool) -> Array:
        def apply(x: Array, layer: Layer) -> tuple[Array, None]:
            return layer(split_batch(x))[0], None

        step = jax.checkpoint(apply) if remat else apply
        if isinstance(self.layers, Layer):
            x, _ = lax.scan(step, x, self.layers)
        else:
            x, _ = self._in_turn(x, lambda x, layer, _: step(x, layer), [None] * len(self.layers))
        return self.norm(x)

    def extend(
        self, caches: tuple[MaybeCache, ...], x: Float[Array, "batch n width"]
    ) -> tuple[Float[Array, "batch n width"], tuple[MaybeCache, ...]]:
        x, extended = self._in_turn(x, lambda x, layer, cache: layer(x, cache), caches)
        return self.norm(x), extended

    def unstacked(self) -> Self:
        backbone = copy.copy(self)
        backbone.layers = nnx.List(self._each_layer())
        return backbone

    def _in_turn(
        self, x: Array, apply: Callable[..., tuple[Array, MaybeCache]], caches: Sequence[MaybeCache]
    ) -> tuple[Array, tuple[MaybeCache, ...]]:
        """Folds `apply(x, layer, cache)` over the layers, and collects the caches."""
        layers, extended = self._each_layer(), []
        for index, cache in zip(range(len(layers)), caches, strict=True):
            if self.offloaded:
                for due in range(index + bool(index), min(index + 2, len(layers))):
                    # The barrier keeps the transfer from starting any earlier than this layer.
                    x, on_host = lax.optimization_barrier((x, layers[due]))
                    layers[due] = jax.device_put(on_host, jax.memory.Space.Device)
            x, cache = apply(x, layers[index], cache)
            extended.append(cache)
        return x, tuple(extended)

    def _each_layer(self) -> list[Layer]:
        if not isinstance(self.layers, Layer):
            return list(self.layers)
        return [
            jax.tree.map(lambda stack, i=i: stack[i], self.layers)
            for i in range(self.config.layers)
        ]
