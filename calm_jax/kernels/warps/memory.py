"""Loads and stores in which each thread has its own address.

A thread reads or writes `count` neighbours along an array's last axis, in as few instructions as
their alignment allows. Their first index there must be a multiple of `count`, unless they end the
row. `plus` is a constant step along the last axes, which costs no instruction.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import arith, llvm
from jaxtyping import Array

from calm_jax.kernels.warps.threads import (
    Operand,
    Register,
    in_each_thread,
    is_interpreted,
    register,
)

Memory = Ref | Array  # the interpreter reads plain arrays, and a code calls its refs arrays

LINE = 32  # words that the caches move together

_WIDEST = 16  # bytes that one instruction moves


def load(
    ref: Memory, at: Sequence[Operand], count: int, plus: Sequence[int] = ()
) -> list[Register]:
    """`ref[at + plus]` and its neighbours, each widened to an int32 or a float32."""
    wide = jnp.int32 if jnp.issubdtype(ref.dtype, jnp.integer) else jnp.float32
    if is_interpreted():
        return list(ref[_places(ref, at, count, plus)].astype(wide).T)
    return [x.astype(wide) for x in _load_as([ref.dtype] * count, ref, at, count, plus)]


def load_pairs(
    ref: Memory, at: Sequence[Operand], count: int, plus: Sequence[int] = ()
) -> list[Register]:
    """`count` bfloat16 numbers, two to a register."""
    if is_interpreted():
        halves = ref[_places(ref, at, count, plus)].reshape(-1, count // 2, 2)
        return list(lax.bitcast_convert_type(halves, jnp.int32).T)
    return _load_as([jnp.int32] * (count // 2), ref, at, count, plus)


def store(
    ref: Ref,
    at: Sequence[Operand],
    numbers: Sequence[Register],
    plus: Sequence[int] = (),
    *,
    where: Register,
) -> None:
    """Only in the threads `where` a condition holds."""
    if is_interpreted():
        places = _places(ref, at, len(numbers), plus, where)
        ref[...] = ref[...].at[places].set(jnp.stack(numbers, -1), mode="drop")
        return
    alignment = _alignment(ref, len(numbers), plus)

    def emit(memory: ir.Value, condition: ir.Value, *values: ir.Value) -> list[ir.Value]:
        index, stored = values[: len(at)], values[len(at) :]
        vector = llvm.mlir_undef(ir.VectorType.get([len(stored)], stored[0].type))
        for place, value in enumerate(stored):
            vector = llvm.insertelement(vector, value, _constant(place))
        with mgpu.when(condition):
            llvm.store(vector, _pointer(memory, index, plus), alignment=alignment)
        return []

    in_each_thread(emit, [ref, where, *map(register, at), *numbers], [])


def prefetch(ref: Memory, at: Sequence[Operand]) -> None:
    """Starts to bring the `LINE` around `ref[at]` into the L2 cache.

    The compiler puts each load off until its use, so a thread would wait for memory many times.
    """

    def emit(memory: ir.Value, *index: ir.Value) -> list[ir.Value]:
        nothing, pointer = ir.Type.parse("!llvm.void"), _pointer(memory, index, ())
        llvm.inline_asm(nothing, [pointer], "prefetch.global.L2 [$0];", "l", has_side_effects=True)
        return []

    if not is_interpreted():
        in_each_thread(emit, [ref, *map(register, at)], [])


def _load_as(
    dtypes: Sequence[DTypeLike], ref: Memory, at: Sequence[Operand], count: int, plus: Sequence[int]
) -> list[Register]:
    alignment = _alignment(ref, count, plus)

    def emit(memory: ir.Value, *index: ir.Value) -> list[ir.Value]:
        kind = ir.VectorType.get([len(dtypes)], mgpu.utils.dtype_to_ir_type(dtypes[0]))
        pointer = _pointer(memory, index, plus)
        vector = llvm.load(kind, pointer, alignment=alignment, invariant=True)
        return [llvm.extractelement(vector, _constant(place)) for place in range(len(dtypes))]

    return in_each_thread(emit, [ref, *map(register, at)], dtypes)


def _alignment(ref: Memory, count: int, plus: Sequence[int]) -> int:
    """In bytes."""
    elements = math.gcd(count, ref.shape[-1], *plus[-1:])
    return math.gcd(elements * ref.dtype.itemsize, _WIDEST)


def _constant(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(64))


def _pointer(memory: ir.Value, index: Sequence[ir.Value], plus: Sequence[int]) -> ir.Value:
    """The offsets are 64 bits wide, since an array may have over 2³¹ elements."""
    kind = ir.MemRefType(memory.type)
    strides, _ = kind.get_strides_and_offset()
    wide = [arith.extui(ir.IntegerType.get_signless(64), i) for i in index]
    offset = mgpu.utils.dyn_dot(wide, [_constant(stride) for stride in strides])
    step = sum(i * stride for i, stride in zip(reversed(plus), reversed(strides), strict=False))
    in_global_memory = llvm.PointerType.get(1)
    pointer: ir.Value = llvm.addrspacecast(in_global_memory, mgpu.utils.memref_ptr(memory))
    for distance in offset, _constant(step):
        pointer = mgpu.utils.getelementptr(pointer, [distance], kind.element_type)
    return pointer


def _places(
    ref: Memory, at: Sequence[Operand], count: int, plus: Sequence[int], where: Array | bool = True
) -> tuple[Array, ...]:
    """For the interpreter. The other threads' places are past the end."""
    steps = [0] * (len(at) - len(plus)) + [*plus]
    index = [register(i) + step for i, step in zip(at, steps, strict=True)]
    *leading, last = (i[:, None] for i in (jnp.where(where, index[0], ref.shape[0]), *index[1:]))
    return *leading, last + jnp.arange(count)
