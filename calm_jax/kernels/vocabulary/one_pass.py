"""A weighted sum of cross-entropies, and both its gradients, from logits that are computed once.

A row's gradient needs its whole softmax, so chunks cut the rows here and not the vocabulary. The
table's gradient sums over the rows, so their weights must be known beforehand.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from calm_jax.core.mesh import target_device
from calm_jax.core.sharding import map_shards, varying_as
from calm_jax.kernels.vocabulary.xla import Table, cross_entropy

# Of one chunk's logits. Each chunk passes over the table's gradient, so it needs many rows.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**29, 2**30
_TILE = 128  # tensor cores want the sides of a product in multiples of this


class Prediction(NamedTuple):
    """The arguments of `cross_entropy`."""

    hidden: Float[Array, "*rows d"]
    table: Float[Array, "v d"] | Table
    targets: Int[Array, "*rows"]


class _Pass(NamedTuple):
    losses: Float[Array, "*rows"]
    d_hidden: Float[Array, "*rows d"]
    d_table: Float[Array, "*shards v d"]


def summed_cross_entropy(
    hidden: Float[Array, "*rows d"],
    table: Float[Array, "v d"] | Table,
    targets: Int[Array, "*rows"],
    weights: Float[Array, "*#rows"] | float,
    *,
    chunk_rows: int | None = None,
) -> Float[Array, ""]:
    """`(weights * cross_entropy(hidden, table, targets)).sum()`, for training.

    With its gradients it takes three products and not four, and holds its logits in the dtype of
    `hidden`. A mesh splits the first axis of the rows.
    """
    chex.assert_equal(table.shape[1:], hidden.shape[-1:])
    chex.assert_shape(targets, hidden.shape[:-1])
    weights = jnp.broadcast_to(jnp.asarray(weights, jnp.float32), targets.shape)
    if isinstance(table, Table):
        return jnp.sum(weights * cross_entropy(hidden, table, targets))
    on_cpu = target_device().platform == "cpu"
    most = chunk_rows or rows_in_a_chunk(len(table), hidden.dtype.itemsize, on_cpu)
    if not targets.ndim:
        hidden, targets, weights = hidden[None], targets[None], weights[None]
    return _summed(*varying_as((hidden, table, targets, weights)), most)


def rows_in_a_chunk(vocab_size: int, itemsize: int, on_cpu: bool = False) -> int:
    """The most whose logits exist at once."""
    fitting = (_CPU_BYTES if on_cpu else _ACCELERATOR_BYTES) // (vocab_size * itemsize)
    return max(fitting // _TILE, 1) * _TILE


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _summed(hidden: Array, table: Array, targets: Array, weights: Array, most: int) -> Array:
    return jnp.sum(weights * cross_entropy(hidden, table, targets))


def _forward(
    hidden: Array, table: Array, targets: Array, weights: Array, most: int
) -> tuple[Array, _Pass]:
    """Each device goes through its own rows, and the table's gradients are added up once."""
    rows = ("batch", *[None] * (targets.ndim - 1))
    losses, d_hidden, d_tables = map_shards(
        functools.partial(_on_one_device, most=most),
        [hidden, table.astype(hidden.dtype), targets, weights],
        [(*rows, None), (None, None), rows, rows],
        _Pass(rows, (*rows, None), ("batch", None, None)),  # type: ignore[arg-type]
    )
    return jnp.sum(weights * losses), _Pass(losses, d_hidden, d_tables.sum(0).astype(table.dtype))


def _backward(_: int, found: _Pass, cotangent: Array) -> tuple[Array, Array, None, Array]:
    d_losses, d_hidden, d_table = ((cotangent * x).astype(x.dtype) for x in found)
    return d_hidden, d_table, None, d_losses


_summed.defvjp(_forward, _backward)


def _on_one_device(hidden: Array, table: Array, targets: Array, weights: Array, most: int) -> _Pass:
    (vocab, width), rows = table.shape, targets.size
    on_cpu = target_device().platform == "cpu"
    if not on_cpu:
        table = jnp.pad(table, [(0, -vocab % _TILE), (0, 0)])
    count = -(-rows // most)
    size = rows if count == 1 else min(-(-rows // (count * _TILE)) * _TILE, most)
    # XLA:CPU would copy the errors, transposed, to give the gradient in the table's own layout.
    outer = "rd,rv->dv" if on_cpu else "rd,rv->vd"

    def in_chunks(x: Array) -> Array:
        """The rows that fill up the last chunk weigh nothing."""
        tail = x.shape[targets.ndim :]
        filled = jnp.pad(x.reshape(rows, *tail), [(0, count * size - rows), *[(0, 0)] * len(tail)])
        return filled.reshape(count, size, *tail)

    def visit(d_table: Array, chunk: list[Array]) -> tuple[Array, tuple[Array, Array]]:
        losses, errors = _losses_and_errors(table, vocab, *chunk)
        d_table += jnp.einsum(outer, chunk[0], errors, preferred_element_type=jnp.float32)
        return d_table, (losses, errors @ table)

    zeros = jnp.zeros(table.shape[::-1] if on_cpu else table.shape, jnp.float32)
    chunks = [in_chunks(x) for x in (hidden, targets, weights)]
    d_table, by_chunk = lax.scan(visit, varying_as(zeros, table), chunks)
    losses, d_hidden = by_chunk
    if on_cpu:
        d_table = lax.optimization_barrier(d_table).T
    return _Pass(
        losses.ravel()[:rows].reshape(targets.shape),
        d_hidden.reshape(-1, width)[:rows].reshape(hidden.shape),
        d_table[None, :vocab],
    )


def _losses_and_errors(
    table: Array, vocab: int, hidden: Float[Array, "rows d"], targets: Array, weights: Array
) -> tuple[Float[Array, "rows"], Float[Array, "rows v"]]:
    """The errors are the logits' gradient. The table's rows from `vocab` on are padding."""
    ids = jnp.arange(len(table))
    # The barriers keep the logits and the errors narrow in memory, and the products plain.
    logits = lax.optimization_barrier(jnp.einsum("rd,vd->rv", hidden, table))
    wanted = jnp.take_along_axis(logits, targets[:, None], 1)[:, 0]
    logits = logits.astype(jnp.float32)
    if len(table) > vocab:
        logits = jnp.where(ids < vocab, logits, -jnp.inf)
    log_total = jax.nn.logsumexp(logits, -1)
    errors = weights[:, None] * (jnp.exp(logits - log_total[:, None]) - (ids == targets[:, None]))
    return log_total - wanted, lax.optimization_barrier(errors.astype(hidden.dtype))
