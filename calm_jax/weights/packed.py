"""What the compressed formats share: the `Weight` interface, from two operations of their own."""

import abc
import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int, PyTree

from calm_jax.core.trees import Tree
from calm_jax.errors import InputError
from calm_jax.kernels.packed_matmul.tiles import in_tiles

STATIC = {"static": True}
MAX_WEIGHTS = 2**31 - 1  # in one matrix, since positions in it are int32

_OUTPUTS_AT_ONCE = 512  # in the backward product


@dataclasses.dataclass(frozen=True, kw_only=True)
class Packed(abc.ABC):
    """A compressed `Weight`: an immutable pytree that is never expanded for longer than one use.

    It is coded as [inputs, outputs]. A table of embeddings is the transpose `T`, so that both its
    rows and its logits are outputs. Gradients flow through it to `x`, and it has none of its own.
    """

    inputs: int = dataclasses.field(metadata=STATIC)
    is_table: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    @abc.abstractmethod
    def outputs(self) -> int: ...

    @abc.abstractmethod
    def _product(
        self, x: Float[Array, "rows inputs"], start: Array | int, size: int
    ) -> Float[Array, "rows size"]:
        """`size` outputs of the product, in float32."""

    @abc.abstractmethod
    def _vectors(self, outputs: Int[Array, "n"]) -> Float[Array, "n inputs"]:
        """The weights of these outputs."""

    @property
    def shape(self) -> tuple[int, int]:
        return (self.outputs, self.inputs) if self.is_table else (self.inputs, self.outputs)

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, is_table=not self.is_table)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self))

    def matmul(self, x: Float[Array, "... n"], *, transposed: bool = False) -> Array:
        if transposed == self.is_table:
            return self.scores(x, 0, self.outputs).astype(x.dtype)
        return _backward(self, x, 0).astype(x.dtype)

    def scores(self, x: Float[Array, "... inputs"], start: Array | int, size: int) -> Array:
        """`size` outputs of the product with `x`, from `start` on, in float32."""
        return _forward(size, self, x, start)

    def take(self, ids: Int[Array, "..."]) -> Float[Array, "... columns"]:
        return _vectors(self, ids) if self.is_table else self.materialize()[ids]

    def materialize(self) -> Float[Array, "rows columns"]:
        vectors = _vectors(self, np.arange(self.outputs))
        return vectors if self.is_table else vectors.T

    def as_table(self) -> Self:
        return self


def is_packed(node: object) -> bool:
    return isinstance(node, Packed)


def in_tiles_of(tile: int, tree: Tree) -> Tree:
    """With its codes laid out for a CPU kernel that reads `tile` outputs, or with 0 as stored."""

    def lay_out(node: PyTree) -> PyTree:
        has_code = is_packed(node) and hasattr(node, "code")
        return dataclasses.replace(node, code=in_tiles(node.code, tile)) if has_code else node

    return jax.tree.map(lay_out, tree, is_leaf=is_packed)


class WouldRound(InputError):
    """Exact coding was asked of weights that bfloat16 does not hold."""


def require_size(weights: int) -> None:
    if weights > MAX_WEIGHTS:
        raise InputError(
            f"A matrix of {weights:,} weights is over the limit of {MAX_WEIGHTS:,} for "
            "compression. Leave it dense with `keep`."
        )


def bfloat16_bits(matrix: Array | np.ndarray) -> np.ndarray:
    """The uint16 patterns of weights that are bfloat16 numbers, in whatever dtype they are held."""
    matrix = np.asarray(matrix)
    require_size(matrix.size)
    narrow = matrix.astype(jnp.bfloat16, copy=False)
    if narrow is not matrix and not np.array_equal(narrow.astype(matrix.dtype), matrix, True):
        raise WouldRound(
            f"Lossless coding is for bfloat16, and these {matrix.dtype} weights would be rounded. "
            "If that is acceptable, say so with `dtype` bfloat16."
        )
    return narrow.view(np.uint16)


def rounded_up(count: int, digits: int) -> int:
    """To this many binary digits, so that matrices of one shape mostly share compiled code."""
    return count + -count % 2 ** max(count.bit_length() - digits, 0)


@jax.jit
def _vectors(weight: Packed, ids: Array) -> Array:
    flat = jnp.where(ids < 0, ids + weight.outputs, ids).ravel().clip(0, weight.outputs - 1)
    return weight._vectors(flat.astype(jnp.int32)).reshape(*ids.shape, weight.inputs)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _forward(size: int, weight: Packed, x: Array, start: Array | int) -> Array:
    @custom_vmap
    def product(weight: Packed, x: Array, start: Array) -> Array:
        # Or XLA would expand every matrix once, before the generation loop, and keep them all.
        weight, x = lax.optimization_barrier((weight, x))
        return weight._product(x.reshape(-1, weight.inputs), start, size).reshape(*x.shape[:-1], -1)

    @product.def_vmap
    def _(count: int, mapped: PyTree, *arguments: PyTree) -> tuple[Array, bool]:
        """A mapped `x` is only more rows, which share one decoding."""
        if not any(jax.tree.leaves((mapped[0], mapped[2]))):
            return product(*arguments), True

        def one(index: Array) -> Array:
            return product(*jax.tree.map(lambda a, m: a[index] if m else a, [*arguments], mapped))

        return lax.map(one, jnp.arange(count)), True

    return product(weight, x, jnp.int32(start))


def _backward(weight: Packed, y: Array, start: Array | int) -> Array:
    """`y @ W.T` in float32, for the outputs from `start` on."""
    size = min(_OUTPUTS_AT_ONCE, y.shape[-1])

    def add(index: Array, total: Array) -> Array:
        places = index * size + jnp.arange(size)
        part = jnp.take(y, places, -1, fill_value=0)
        vectors = _vectors(weight, start + places).astype(y.dtype)
        return total + jnp.dot(part, vectors, preferred_element_type=jnp.float32)

    zeros = jnp.zeros((*y.shape[:-1], weight.inputs), jnp.float32)
    return lax.fori_loop(0, -(-y.shape[-1] // size), add, zeros)


_Saved = tuple[Packed, Array, Array]  # the weight, the start, and a number in the dtype of x


def _forward_saving(size: int, weight: Packed, x: Array, start: Array) -> tuple[Array, _Saved]:
    return _forward(size, weight, x, start), (weight, start, jnp.zeros((), x.dtype))


def _pull_back(size: int, saved: _Saved, cotangent: Array) -> tuple[None, Array, None]:
    weight, start, like = saved
    return None, _backward(weight, cotangent, start).astype(like.dtype), None


_forward.defvjp(_forward_saving, _pull_back)
