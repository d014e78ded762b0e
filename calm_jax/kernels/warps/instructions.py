"""The instructions that Pallas lacks. Each has its PTX, and a body that says what it does.

A card runs the PTX, and the interpreter runs the body. A *pair* is two bfloat16 numbers in an
int32, the first in its low half.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm
from jaxtyping import Array

from calm_jax.kernels.warps.threads import (
    LANES,
    MEMBERS,
    QUADS,
    THREADS,
    WARPS,
    Operand,
    Register,
    in_each_thread,
    is_interpreted,
    register,
)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

ONES = 0x3F803F80  # the pair (1, 1)


def word(bits: int) -> int:
    """The int32 with these 32 bits."""
    return bits - 2**32 if bits >= 2**31 else bits


def _instruction(
    ptx: str, *results: DTypeLike
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`ptx` numbers the results first, and then the arguments."""

    def constraint(value: ir.Type) -> str:
        return "f" if isinstance(value, ir.FloatType) else "r"

    def emit(*values: ir.Value) -> list[ir.Value]:
        types = [mgpu.utils.dtype_to_ir_type(dtype) for dtype in results]
        constraints = [f"={constraint(t)}" for t in types] + [constraint(x.type) for x in values]
        kind = llvm.StructType.get_literal(types) if len(types) > 1 else types[0]
        # What a warp does together must not be moved into a branch that some threads skip.
        stays = ".sync" in ptx
        found: Any = llvm.inline_asm(
            kind, values, ptx, ",".join(constraints), has_side_effects=stays
        )
        if len(types) == 1:
            return [found]
        return [llvm.extractvalue(t, found, [i]) for i, t in enumerate(types)]

    def decorate(meaning: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(meaning)
        def run(*operands: Operand) -> Any:
            registers = [register(word(x) if isinstance(x, int) else x) for x in operands]
            if is_interpreted():
                return meaning(*registers)
            found = in_each_thread(emit, registers, results)
            return found if len(found) > 1 else found[0]

        return run

    return decorate


@_instruction("prmt.b32 $0, $1, $2, $3;", jnp.int32)
def permute(low: Operand, high: Operand, selector: Operand) -> Register:
    """Four of the eight bytes of two words, as the selector's lowest four hex digits name them.

    With 8 added to a digit, the byte's top bit fills the place.
    """
    result = register(0)
    for place in range(4):
        digit = jnp.right_shift(selector, 4 * place)
        on_top = jnp.where(digit & 4, high, low) << 24 - 8 * (digit & 3)
        result |= (on_top >> jnp.where(digit & 8, 31, 24) & 0xFF) << 8 * place
    return result


@_instruction("lop3.b32 $0, $1, $2, $3, 0xCA;", jnp.int32)
def select_bits(mask: Operand, ones: Operand, zeros: Operand) -> Register:
    """The bits of `ones` where the mask has a 1, and elsewhere those of `zeros`."""
    return jnp.bitwise_and(mask, ones) | jnp.bitwise_and(jnp.invert(mask), zeros)


@_instruction("popc.b32 $0, $1;", jnp.int32)
def count_ones(x: Register) -> Register:
    return lax.population_count(x)


@_instruction("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", jnp.int32)
def word_of_lane(x: Register, lane: Register) -> Register:
    """What another thread of the same warp has."""
    return x[jnp.arange(THREADS) & -LANES | lane & LANES - 1]


def of_lane(x: Register, lane: Register) -> Register:
    """`word_of_lane` for a float32."""
    moved = word_of_lane(lax.bitcast_convert_type(x, jnp.int32), lane)
    return lax.bitcast_convert_type(moved, jnp.float32)


def _halves(pairs: Operand) -> Array:
    return lax.bitcast_convert_type(pairs, jnp.bfloat16).astype(jnp.float32)


def _joined(halves: Array) -> Register:
    return lax.bitcast_convert_type(halves.astype(jnp.bfloat16), jnp.int32)


@_instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", jnp.int32)
def pair(first: Register, second: Register) -> Register:
    return _joined(jnp.stack([first, second], -1))


@_instruction("fma.rn.bf16x2 $0, $1, $2, $3;", jnp.int32)
def multiply_add(a: Operand, b: Operand, c: Operand) -> Register:
    """a · b + c for both numbers of pairs, rounded once."""
    return _joined(_halves(a) * _halves(b) + _halves(c))


@_instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
    *[jnp.float32] * 4,
)
def _mma(*operands: Operand) -> list[Register]:
    """C + A·B, from four pairs of A [16, 16], two of B [16, 8] and four numbers of C [16, 8]."""
    a = _halves(jnp.stack(operands[:4])).reshape(2, 2, WARPS, QUADS, MEMBERS, 2)
    b = _halves(jnp.stack(operands[4:6])).reshape(2, WARPS, MEMBERS, 2, MEMBERS, 2)
    product = jnp.einsum("kiwqtp,kwmjtp->ijwqm", a, b, precision="highest")
    return list(jnp.stack(operands[6:]) + product.reshape(4, THREADS))


Sums = Sequence[Sequence[Operand]]  # two for each vector of a quad


def add_products(
    sums: Sums, left: Sequence[Sequence[Operand]], right: Sequence[Register]
) -> list[list[Register]]:
    """Multiplies each quad's `left` vectors by every quad's `right` one, on the tensor cores.

    A vector is a list of an even number of pairs in each member of a quad. Which member holds
    which entries does not matter, if it is the same on both sides. A quad has an even number of
    `left` vectors. For each, member m adds the products with the `right` vectors of the quads 2m
    and 2m + 1 to its two `sums`.
    """
    results = []
    for i in range(0, len(left), 2):
        upper, lower = left[i], left[i + 1]
        four: Sequence[Any] = [*sums[i], *sums[i + 1]]
        for k in range(0, len(right), 2):
            a = upper[k], lower[k], upper[k + 1], lower[k + 1]
            four = _mma(*a, right[k], right[k + 1], *four)
        results += [list(four[:2]), list(four[2:])]
    return results
