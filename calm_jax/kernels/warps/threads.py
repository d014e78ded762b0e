"""A block of four warps: its registers, its threads' places, and how a grid of them starts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax._src import config
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, PyTree, Shaped

WARPS, LANES = 4, 32
THREADS = WARPS * LANES
QUADS, MEMBERS = 8, 4  # how `mma` divides a warp's lanes

Register = Shaped[Array, "128"]  # one number in each thread
Operand = Array | int | float  # a register, or a number that all threads share

_LAYOUT = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)


class Thread(NamedTuple):
    """Where each thread is: `lane` is 4 · `quad` + `member`."""

    warp: Register
    lane: Register
    quad: Register
    member: Register

    @classmethod
    def each(cls) -> "Thread":
        index = _in_registers(lax.iota(jnp.int32, THREADS))
        lane = index & LANES - 1
        return cls(index >> 5, lane, lane >> 2, lane & MEMBERS - 1)


def is_interpreted() -> bool:
    """Whether `plgpu.force_gpu_interpret_mode` is in force.

    Pallas's own interpreter cannot run PTX, so these kernels then run as plain JAX.
    """
    return config.pallas_tpu_interpret_mode_context_manager.value is not None


def register(x: Operand) -> Register:
    if jnp.shape(x):
        return jnp.asarray(x)
    return _in_registers(lax.broadcast(x, (THREADS,)))


def _in_registers(x: Array) -> Register:
    return x if is_interpreted() else plgpu.layout_cast(x, _LAYOUT)


def in_each_thread(
    emit: Callable[..., Sequence[ir.Value]],
    arguments: Sequence[Ref | Register],
    results: Sequence[DTypeLike],
) -> list[Register]:
    """Runs the MLIR that `emit` builds. It gets refs, and a scalar for each register."""

    def scalar(x: ir.Value | mgpu.FragmentedArray) -> ir.Value:
        if not isinstance(x, mgpu.FragmentedArray):
            return x
        return vector.extract(x.registers.item(), [], [0])

    def fragment(x: ir.Value, dtype: DTypeLike) -> mgpu.FragmentedArray:
        signed = mgpu.utils.is_signed(dtype)
        return mgpu.FragmentedArray.splat(x, (THREADS,), _LAYOUT.to_mgpu(), is_signed=signed)

    @plgpu.inline_mgpu(
        arg_types=[_LAYOUT if isinstance(x, jax.Array) else plgpu.RefType() for x in arguments],
        return_type=[plgpu.ShapeDtypeStruct((THREADS,), jnp.dtype(x), _LAYOUT) for x in results],
    )
    def inline(_: object, *values: ir.Value | mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
        return list(map(fragment, emit(*map(scalar, values)), results))

    return inline(*arguments)


def launch(
    kernel: Callable[..., None], inputs: PyTree, outputs: PyTree, *, name: str, **grid: int
) -> PyTree:
    """Calls `kernel(inputs, outputs, **place)` in a block for each place in the `grid`.

    Both arguments are pytrees of refs. `outputs` gives the shapes of the results. Only the grid's
    last axis may be longer than 65,535.
    """
    if is_interpreted():
        return _block_by_block(kernel, inputs, outputs, grid)
    arrays, input_structure = jax.tree.flatten(inputs)
    shapes, output_structure = jax.tree.flatten(outputs)

    def block(*refs: Ref) -> None:
        kernel(
            jax.tree.unflatten(input_structure, refs[: len(arrays)]),
            jax.tree.unflatten(output_structure, refs[len(arrays) :]),
            **{axis: lax.axis_index(axis) for axis in grid},
        )

    options = plgpu.CompilerParams(
        approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
    )
    run = plgpu.kernel(
        block,
        out_type=shapes,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name=name,
        compiler_params=options,
    )
    return jax.tree.unflatten(output_structure, run(*arrays))


def _block_by_block(
    kernel: Callable[..., None], inputs: PyTree, outputs: PyTree, grid: dict[str, int]
) -> PyTree:
    """In plain JAX. What no thread stores stays NaN."""
    arrays = jax.tree.map(jnp.asarray, inputs)
    refs = jax.tree.map(lambda x: jax.new_ref(jnp.full(x.shape, jnp.nan, x.dtype)), outputs)

    def block(number: Array, _: None) -> None:
        place = jnp.unravel_index(number, tuple(grid.values()))
        kernel(arrays, refs, **dict(zip(grid, place, strict=True)))

    lax.fori_loop(0, math.prod(grid.values()), block, None)
    return jax.tree.map(jax.freeze, refs)
