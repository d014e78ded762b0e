"""A cache that keeps every key and value as it came."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int


class ExactCache(NamedTuple):
    """A `Cache` of fixed capacity. Each sequence has its own length."""

    keys: Float[Array, "batch capacity kv_heads d"]
    values: Float[Array, "batch capacity kv_heads d"]
    lengths: Int[Array, "batch"]

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], dtype: DTypeLike) -> Self:
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros(shape[0], jnp.int32))

    def positions(self, count: int) -> Int[Array, "batch n"]:
        return self.lengths[:, None] + jnp.arange(count)

    def append(self, keys: Array, values: Array) -> Self:
        """Entries past the capacity are dropped, so the caller sizes the cache to its request."""
        batch, count = keys.shape[:2]
        slots = jnp.arange(batch)[:, None], self.positions(count)
        return self._replace(
            keys=self.keys.at[slots].set(keys, mode="drop", unique_indices=True),
            values=self.values.at[slots].set(values, mode="drop", unique_indices=True),
            lengths=self.lengths + count,
        )

    def attend(self, queries: Array) -> Array:
        count = queries.shape[1]
        visible = jnp.arange(self.keys.shape[1]) <= self.positions(count)[..., None] - count
        return jax.nn.dot_product_attention(queries, self.keys, self.values, mask=visible[:, None])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)
