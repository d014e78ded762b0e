"""Reductions over `hidden @ table.T` that, for many rows, hold a chunk of its columns at once.

Chunks cut the vocabulary and not the rows, so a batch that is split over devices stays split.
"""

import functools
import math
from collections.abc import Callable
from typing import Protocol, TypeVar, runtime_checkable

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int, PyTree

from calm_jax.core.sharding import varying_as
from calm_jax.kernels.by_output import by_output_matmul

CHUNK = 4096
_FEW_ROWS = 64

State = TypeVar("State")


@runtime_checkable
class Table(Protocol):
    """A compressed table of [v, d], which gives chunks of logits without being expanded."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def scores(self, x: Float[Array, "*rows d"], start: Array | int, size: int) -> Array:
        """`x @ table[start : start + size].T`, in float32."""

    def take(self, ids: Int[Array, "..."]) -> Float[Array, "... d"]: ...


def _fold(
    visit: Callable[..., State],
    state: State,
    hidden: Array,
    table: Array | Table,
    chunk: int,
    mask: bool = True,
) -> State:
    """Folds `visit(state, logits, ids, rows)` over the chunks; `rows` is that part of the table.

    The last chunk overlaps the one before it. With `mask`, its repeated logits are −∞.
    """
    vocab = table.shape[0]
    count = -(-vocab // chunk)
    size = -(-vocab // count)
    if count > 1:
        size = min(-(-size // 128) * 128, chunk)  # whole tiles

    def step(index: Array | int, state: State) -> State:
        start = jnp.minimum(index * size, vocab - size)
        if isinstance(table, Table):
            rows, logits = None, table.scores(hidden, start, size)
        else:
            rows = lax.dynamic_slice_in_dim(table, start, size).astype(hidden.dtype)
            logits = jnp.einsum("...d,vd->...v", hidden, rows, preferred_element_type=jnp.float32)
        ids = start + jnp.arange(size)
        if mask and vocab % size:
            logits = jnp.where(ids >= index * size, logits, -jnp.inf)
        return visit(state, logits, ids, rows)

    state = varying_as(state, hidden, table)
    return step(0, state) if count == 1 else lax.fori_loop(0, -(-vocab // size), step, state)


def argmax(
    hidden: Float[Array, "*rows d"], table: Float[Array, "v d"] | Table, *, chunk: int = CHUNK
) -> Int[Array, "*rows"]:
    """`jnp.argmax(hidden @ table.T, axis=-1)`, ties going to the lowest id."""
    chex.assert_equal(table.shape[1:], hidden.shape[-1:])

    @custom_vmap
    def likeliest(hidden: Array, table: Array | Table) -> Array:
        # A chunk is a copy, which costs a few rows as much as their product with it.
        if isinstance(table, Table) or math.prod(hidden.shape[:-1]) > _FEW_ROWS or chunk != CHUNK:
            return _argmax_by_chunks(hidden, table, chunk)
        logits = by_output_matmul(hidden, table.astype(hidden.dtype))
        return _first_largest(jnp.moveaxis(logits, -1, 0), 0)[1]  # as they lie on a CPU

    @likeliest.def_vmap
    def _(_: int, mapped: list[PyTree], hidden: Array, table: Array | Table) -> tuple[Array, bool]:
        """A mapped `hidden` is only more rows."""
        if not any(jax.tree.leaves(mapped[1])):
            return likeliest(hidden, table), True
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(functools.partial(_argmax_by_chunks, chunk=chunk), axes)(
            hidden, table
        ), True

    return likeliest(*lax.stop_gradient((hidden, table)))


def _first_largest(logits: Array, axis: int) -> tuple[Array, Array]:
    """The maximum and its place. Two plain reductions are vectorised, and `argmax` is not."""
    top, places = logits.max(axis, keepdims=True), lax.broadcasted_iota("int32", logits.shape, axis)
    return top.squeeze(axis), jnp.where(logits < top, logits.shape[axis], places).min(axis)


def _argmax_by_chunks(hidden: Array, table: Array | Table, chunk: int) -> Array:
    def visit(
        state: tuple[Array, Array], logits: Array, ids: Array, _: Array
    ) -> tuple[Array, Array]:
        top, place = _first_largest(logits, logits.ndim - 1)
        return jnp.maximum(top, state[0]), jnp.where(top > state[0], ids[0] + place, state[1])

    rows = hidden.shape[:-1]
    start = jnp.full(rows, -jnp.inf, jnp.float32), jnp.zeros(rows, jnp.int32)
    return _fold(visit, start, hidden, table, chunk, mask=False)[1]


def cross_entropy(
    hidden: Float[Array, "*rows d"],
    table: Float[Array, "v d"] | Table,
    targets: Int[Array, "*rows"],
    *,
    chunk: int = CHUNK,
) -> Float[Array, "*rows"]:
    """−log softmax(hidden @ table.T)[target] for each row, in float32.

    The backward pass computes each chunk's logits again instead of storing them.
    """
    chex.assert_equal(table.shape[1:], hidden.shape[-1:])
    chex.assert_shape(targets, hidden.shape[:-1])
    if isinstance(table, Table):  # it has no gradient, and that of `hidden` is JAX's own
        return _forward(hidden, table, targets, chunk)[0]
    return _cross_entropy(*varying_as((hidden, table, targets)), chunk)


def _forward(
    hidden: Array, table: Array | Table, targets: Array, chunk: int
) -> tuple[Array, PyTree]:
    def visit(total: Array, logits: Array, *_: Array) -> Array:
        return jnp.logaddexp(total, jax.nn.logsumexp(logits, -1))

    log_total = _fold(visit, jnp.full(targets.shape, -jnp.inf, jnp.float32), hidden, table, chunk)
    rows = table.take(targets) if isinstance(table, Table) else table[targets]
    wanted = rows.astype(hidden.dtype).astype(jnp.float32)
    return log_total - jnp.sum(hidden * wanted, -1), (hidden, table, targets, log_total)


def _backward(chunk: int, saved: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, None]:
    hidden, table, targets, log_total = saved

    def visit(
        state: tuple[Array, Array], logits: Array, ids: Array, rows: Array
    ) -> tuple[Array, Array]:
        is_target = (ids == targets[..., None]) & (logits > -jnp.inf)
        error = cotangent[..., None] * (jnp.exp(logits - log_total[..., None]) - is_target)
        product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
        d_hidden = state[0] + product("...v,vd->...d", error.astype(rows.dtype), rows)
        # The barrier keeps XLA:CPU from folding the transpose into the errors, which it would copy.
        d_rows = lax.optimization_barrier(
            product("...d,...v->dv", hidden, error.astype(rows.dtype))
        ).T
        d_rows += lax.dynamic_slice_in_dim(state[1], ids[0], len(ids))
        return d_hidden, lax.dynamic_update_slice_in_dim(state[1], d_rows, ids[0], 0)

    zeros = jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(table, jnp.float32)
    d_hidden, d_table = _fold(visit, zeros, hidden, table, chunk)
    return d_hidden.astype(hidden.dtype), d_table.astype(table.dtype), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _cross_entropy(hidden: Array, table: Array | Table, targets: Array, chunk: int) -> Array:
    return _forward(hidden, table, targets, chunk)[0]


_cross_entropy.defvjp(_forward, _backward)
