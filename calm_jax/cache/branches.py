"""A continuation of every prefix of a sequence at once, all sharing the sequence's cache."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from calm_jax.cache.exact import ExactCache


class Branches(NamedTuple):
    """A `Cache` whose entry i continues entries 0 … i of a full `trunk`.

    Each `append` adds one step to every branch. A branch sees its prefix and its own steps.
    """

    trunk: ExactCache
    keys: tuple[Float[Array, "batch n kv_heads d"], ...] = ()
    values: tuple[Float[Array, "batch n kv_heads d"], ...] = ()

    def positions(self, count: int) -> Int[Array, "1 n"]:
        return jnp.arange(count)[None] + 1 + len(self.keys)

    def append(self, keys: Array, values: Array) -> Self:
        return self._replace(keys=(*self.keys, keys), values=(*self.values, values))

    def attend(self, queries: Array) -> Array:
        batch, n, kv_heads, size = self.trunk.keys.shape
        grouped = queries.reshape(batch, n, kv_heads, -1, size)

        def scores(subscripts: str, keys: Array) -> Array:
            return jnp.einsum(subscripts, grouped, keys, preferred_element_type=jnp.float32)

        in_prefix = jnp.tri(n, dtype=bool)[:, None, None]
        shared = jnp.where(in_prefix, scores("bnhgd,bthd->bnhgt", self.trunk.keys), -jnp.inf)
        own = scores("bnhgd,tbnhd->bnhgt", jnp.stack(self.keys))
        weights = jax.nn.softmax(jnp.concatenate([shared, own], -1) * size**-0.5).astype(
            queries.dtype
        )
        mixed = jnp.einsum("bnhgt,bthd->bnhgd", weights[..., :n], self.trunk.values)
        mixed += jnp.einsum("bnhgt,tbnhd->bnhgd", weights[..., n:], jnp.stack(self.values))
        return mixed.reshape(queries.shape)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self))
