"""The few weights that a code cannot hold, and their share of a product."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, UInt16

AT_ONCE = 2048  # a longer list is a multiple of this

_MOST_TERMS = 2**21  # of one pass over all patches, which saves a decoding step a loop


class Patches(NamedTuple):
    positions: Int[Array, "patches"]  # output · inputs + input, rising; then past the end
    weights: UInt16[Array, "patches"]  # the bits of bfloat16

    def add_to(
        self, product: Float[Array, "rows size"], x: Float[Array, "rows inputs"], start: Array
    ) -> Float[Array, "rows size"]:
        """`product` has the outputs from `start` on."""
        rows, inputs = x.shape
        count = len(self.weights)
        if rows * count > _MOST_TERMS:
            count = min(count, AT_ONCE)

        def patch(block: Array | int, product: Array) -> Array:
            positions, bits = (lax.dynamic_slice_in_dim(a, block * count, count) for a in self)
            output, input_ = lax.div(positions, inputs), lax.rem(positions, inputs)
            weights = lax.bitcast_convert_type(bits, jnp.bfloat16).astype(jnp.float32)
            terms = x.at[:, input_].get(mode="promise_in_bounds") * weights
            return product.at[:, output - start].add(
                terms, mode="drop", indices_are_sorted=True, wrap_negative_indices=False
            )

        if len(self.weights) == count:
            return patch(0, product) if count else product
        firsts, lasts = self.positions[::count], self.positions[count - 1 :: count]
        before, end = jnp.sum(lasts < start * inputs), (start + product.shape[1]) * inputs
        return lax.fori_loop(before, jnp.sum(firsts < end), patch, product)
