"""Attention over a part of the positions, in a form that can be merged with the other parts."""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

MASKED = -1e30  # finite, so that a part with no position merges without NaN

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


class Partial(NamedTuple):
    peak: Float[Array, "*queries 1"]  # the largest score
    total: Float[Array, "*queries 1"]  # Σ exp(score − peak)
    mixed: Float[Array, "*queries d"]  # Σ exp(score − peak)·value

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Self:
        zeros = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(zeros + MASKED, zeros, jnp.zeros(shape, jnp.float32))

    def merge(self, other: Self) -> Self:
        peak = jnp.maximum(self.peak, other.peak)
        ours, theirs = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        total = ours * self.total + theirs * other.total
        return type(self)(peak, total, ours * self.mixed + theirs * other.mixed)

    def merged(self) -> Self:
        """A few parts, along a leading axis. Unlike a reduction, this needs no GPU kernel."""
        peak = functools.reduce(jnp.maximum, self.peak)
        shares = [jnp.exp(own - peak) for own in self.peak]

        def weighted(parts: Array) -> Array:
            return functools.reduce(jnp.add, map(jnp.multiply, shares, parts))

        return type(self)(peak, weighted(self.total), weighted(self.mixed))

    def result(self) -> Array:
        """Zero where there was no position."""
        return self.mixed / jnp.maximum(self.total, 1)


def attend_to(
    queries: Float[Array, "batch kv_heads g d"],
    keys: Float[Array, "batch kv_heads n d"],
    values: Float[Array, "batch kv_heads n d"],
    visible: Bool[Array, "batch n"],
) -> Partial:
    scores = _product("bhgd,bhnd->bhgn", queries, keys) * keys.shape[-1] ** -0.5
    visible = visible[:, None, None]
    peak = jnp.where(visible, scores, MASKED).max(-1, keepdims=True)
    weights = jnp.where(visible, jnp.exp(scores - peak), 0)
    mixed = _product("bhgn,bhnd->bhgd", weights.astype(values.dtype), values)
    return Partial(peak, weights.sum(-1, keepdims=True), mixed)
