"""A layer's cache as one cache for each KV head, so that each can have its own bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array

from calm_jax.cache.base import Cache


class ByHead(NamedTuple):
    heads: tuple[Cache, ...]

    def positions(self, count: int) -> Array:
        return self.heads[0].positions(count)

    def append(self, keys: Array, values: Array) -> Self:
        parts = zip(self.heads, self._split(keys), self._split(values), strict=True)
        return type(self)(tuple(head.append(k, v) for head, k, v in parts))

    def attend(self, queries: Array) -> Array:
        parts = zip(self.heads, self._split(queries), strict=True)
        return jnp.concatenate([head.attend(q) for head, q in parts], axis=2)

    @property
    def nbytes(self) -> int:
        return sum(head.nbytes for head in self.heads)

    def _split(self, x: Array) -> list[Array]:
        return jnp.split(x, len(self.heads), axis=2)


def by_layer(caches: Sequence[Cache], layers: int) -> tuple[Cache, ...]:
    """From a cache for each layer, or for each head of each layer, to one for each layer."""
    heads = len(caches) // layers
    if heads == 1:
        return tuple(caches)
    return tuple(ByHead(tuple(caches[i : i + heads])) for i in range(0, len(caches), heads))


def apart(caches: Sequence[Cache]) -> tuple[Any, ...]:
    """Undoes `by_layer`."""
    return tuple(one for c in caches for one in (c.heads if isinstance(c, ByHead) else [c]))
