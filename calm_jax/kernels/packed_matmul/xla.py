"""The product in plain XLA: a slab of outputs is decoded, used while in cache, and dropped."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PyTree

from calm_jax.core.mesh import target_device
from calm_jax.kernels.packed_matmul.code import OCTET, UNIT, Code, by_unit, sums_before
from calm_jax.kernels.packed_matmul.tiles import columns, in_tiles

_CPU_SLAB, _ACCELERATOR_SLAB = 2**20, 2**24  # weights


@dataclasses.dataclass(frozen=True)
class _Units:
    """Every `Unit` at once, as [units, 4, 8, outputs]."""

    count: int

    @property
    def k(self) -> Array:
        return jnp.arange(UNIT).reshape(-1, OCTET, 1)

    def words(self, array: Array, width: int) -> Array:
        if width <= UNIT // OCTET:
            words = array.reshape(self.count, width, 1, -1)
            return jnp.repeat(words, UNIT // OCTET // width, 1)
        words = array.reshape(self.count, UNIT // OCTET, width * OCTET // 32, -1)
        return jnp.repeat(words, 32 // width, 2)

    def line(self, array: Array, span: int) -> Array:
        return by_unit(array, span, self.count)[:, None]

    def spread(self, line: Array) -> Array:
        return line

    def sum_before(self, function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
        return self.line(sums_before(function(*arrays)), 1)


def expand(code: Code) -> Float[Array, "inputs outputs"]:
    """The whole matrix, in float32."""
    return in_tiles(code, 0).decode(_Units(code.shape[0] // UNIT)).reshape(code.shape)


def slice_outputs(code: Code, start: Array | int, size: int) -> Code:
    if code.tile:
        return take_outputs(code, start + jnp.arange(size))
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size, 1), code)


def not_before(x: Array, tree: PyTree) -> PyTree:
    """`tree`, made to depend on `x` where an optimisation barrier does not do that.

    Older versions of XLA:CPU drop barriers before scheduling, and then decode every layer first.
    """
    if jax.__version_info__ >= (0, 12) or target_device().platform != "cpu":
        return tree
    never = jnp.abs(x[0, 0]) < -1
    return jax.tree.map(lambda array: jnp.where(never, jnp.zeros((), array.dtype), array), tree)


def take_outputs(code: Code, outputs: Array) -> Code:
    """The code of these outputs alone, which is not in tiles."""
    taken = jax.tree.map(lambda array: take_columns(array, outputs, code.tile), code)
    return dataclasses.replace(taken, tile=0)


def take_columns(array: Array, outputs: Array, tile: int = 0) -> Array:
    if target_device().platform == "tpu" and not tile:
        # It would take columns from a transposed copy of it all.
        return array[jnp.arange(len(array))[:, None], outputs]
    if array.dtype == jnp.bfloat16:  # LLVM aborts the process on some such gathers for AVX2
        return take_columns(array.view(jnp.uint16), outputs, tile).view(jnp.bfloat16)
    return columns(array, tile, outputs) if tile else array[:, outputs]


def by_slabs(product: Callable[[Array | int, int], Array], x: Array, outputs: int) -> Array:
    """[rows, outputs], from `product(start, size)` of `x` with a few outputs at a time."""
    rows, inputs = x.shape
    most = _CPU_SLAB if target_device().platform == "cpu" else _ACCELERATOR_SLAB
    count = -(-outputs // max(most // inputs // 128 * 128, 128))
    if count == 1 or inputs * outputs <= most:
        return product(0, outputs)
    size = -(-outputs // (128 * count)) * 128

    def step(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * size, outputs - size)  # the last overlaps the one before
        return lax.dynamic_update_slice_in_dim(result, product(start, size), start, 1)

    # Zeros depend on nothing, so XLA would allocate every layer's at the start of the program.
    unwritten = jnp.broadcast_to(x[:, :1].astype(jnp.float32), (rows, outputs))
    return lax.fori_loop(0, count, step, unwritten)


def _one_row(x: Float[Array, "1 inputs"], code: Code) -> Float[Array, "1 outputs"]:
    """Sums 8 weights' terms as it decodes them, so that no decoded weight reaches memory."""
    octets = x.astype(jnp.float32).reshape(-1, UNIT // OCTET, OCTET)
    sums = code.octet_sums(octets).reshape(-1, code.shape[1])
    return jnp.dot(jnp.ones((1, len(sums))), sums, precision="highest")  # faster than a reduction


def matmul(x: Float[Array, "rows inputs"], code: Code) -> Float[Array, "rows outputs"]:
    def product(start: Array | int, size: int) -> Array:
        slab = not_before(x, slice_outputs(code, start, size))
        if len(x) == 1:
            return _one_row(x, slab)
        return jnp.dot(x, expand(slab).astype(x.dtype), preferred_element_type=jnp.float32)

    return by_slabs(product, x, code.shape[1])
