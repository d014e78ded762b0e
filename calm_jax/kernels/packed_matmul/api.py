"""Checks the arguments and chooses an implementation."""

import functools
import importlib
from collections.abc import Callable
from typing import Literal, get_args

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from calm_jax.core.sharding import map_shards
from calm_jax.kernels import trials
from calm_jax.kernels.dispatch import Operation
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul import cpu
from calm_jax.kernels.packed_matmul.code import UNIT, Code
from calm_jax.kernels.packed_matmul.lossless import LosslessCode
from calm_jax.kernels.packed_matmul.low_bit import LowBitCode
from calm_jax.kernels.packed_matmul.patches import Patches
from calm_jax.kernels.packed_matmul.tiles import in_tiles
from calm_jax.kernels.packed_matmul.xla import slice_outputs

Implementation = Literal["reference", "xla", "cpu", "tpu", "gpu"]


def packed_matmul(
    x: Float[Array, "rows inputs"], code: Code, *, implementation: Implementation | None = None
) -> Float[Array, "rows outputs"]:
    """`x @ W` in float32, for the matrix W that `code` holds.

    >>> integers, scale, zero = np.array([[3], [9]]), np.full((1, 1), 0.5), np.ones((1, 1))
    >>> packed_matmul(jnp.ones((1, 2)), LowBitCode.encode(integers, scale, zero, 4, 32)).item()
    5.0

    Args:
        implementation: By default the best for the platform, which is "cpu" only for a code that
            `load` has laid out for it. That one rounds each row of `x` to 16-bit integers for a
            `LowBitCode`. One that is named runs or fails.
    """
    return some_outputs(x, code, 0, code.shape[1], implementation=implementation)


def some_outputs(
    x: Float[Array, "rows inputs"],
    code: Code,
    start: Array | int,
    size: int,
    patches: Patches | None = None,
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "rows size"]:
    """`size` outputs of `packed_matmul` from `start` on, with the share of any `patches`."""
    chex.assert_rank(x, 2)
    chex.assert_axis_dimension_comparator(
        x, 1, lambda inputs: 0 <= code.shape[0] - inputs < UNIT, f"about {code.shape[0]}"
    )
    chex.assert_scalar_in(size, 0, code.shape[1])
    bits = getattr(code, "bits", None)
    chosen = PACKED_MATMUL.choose(implementation, dtype=x.dtype.name, bits=bits)
    implementation = "xla" if chosen == "cpu" and not (implementation or code.tile) else chosen
    return _run(x, code, jnp.int32(start), patches, size, implementation)


@functools.partial(jax.jit, static_argnums=(4, 5))  # a model's layers share one trace
def _run(
    x: Array, code: Code, start: Array, patches: Patches | None, size: int, implementation: str
) -> Array:
    if implementation == "cpu":
        return _by_rows(lambda x, *rest: cpu.matmul(x, size, *rest), x, code, start, patches)
    # Imported late, since loading Pallas takes longer than many a CPU job.
    module = importlib.import_module(f"{__package__}.{implementation}")
    padded = jnp.pad(x, [(0, 0), (0, -x.shape[1] % UNIT)])
    product = _by_rows(module.matmul, padded, slice_outputs(code, start, size))
    return patches.add_to(product, x, start) if patches else product


def _by_rows(function: Callable[..., Array], x: Array, *whole: PyTree) -> Array:
    """Each device takes its share of the rows of `x`, and all of the other arguments."""
    arrays, structure = jax.tree.flatten(whole)
    return map_shards(
        lambda x, *arrays: function(x, *jax.tree.unflatten(structure, arrays)),
        [x, *arrays],
        [("batch", None), *((None,) * array.ndim for array in arrays)],
        ("batch", None),
    )


def _trial(dtype: str, bits: int | None) -> trials.Job:
    """`bits` is None for the lossless code."""
    side = trials.size(512, 4096)
    jobs = [(16, _random_code(bits, (side, side), 64, np.float16))]
    if PACKED_MATMUL.best(dtype=dtype) == "gpu":
        # That kernel is other code for many rows, and for sizes that fill no whole run or block.
        jobs.append((70, _random_code(bits, (576, 131), 128, jnp.bfloat16)))
    xs = [trials.normal(1, (rows, code.shape[0]), dtype) for rows, code in jobs]
    codes = [code for _, code in jobs]
    tiled = [in_tiles(code, library.kernels().tile) for code in codes] if library.runs_on() else []

    def run(
        implementation: Implementation, xs: list[Array], codes: list[Code], tiled: list[Code]
    ) -> list[Array]:
        pairs = zip(xs, tiled if implementation == "cpu" else codes, strict=True)
        return [packed_matmul(x, code, implementation=implementation) for x, code in pairs]

    return run, (xs, *jax.device_put((codes, tiled)))


def _random_code(
    bits: int | None, shape: tuple[int, int], group_size: int, scale_dtype: DTypeLike
) -> LosslessCode | LowBitCode:
    """Each group has a scale and a zero of its own, so that reading another's shows."""
    if not bits:
        return LosslessCode.encode(np.asarray(trials.normal(0, shape, "bfloat16")).view("u2"))[0]
    rng, groups = np.random.default_rng(0), (-(-shape[0] // group_size), shape[1])
    integers, zeros = (rng.integers(2**bits, size=x, dtype=np.uint8) for x in (shape, groups))
    scales = (rng.uniform(0.5, 2, groups) / 2**bits).astype(scale_dtype)
    return LowBitCode.encode(integers, scales, zeros, bits, group_size)


PACKED_MATMUL: Operation[Implementation] = Operation(
    "packed_matmul", get_args(Implementation), _trial
)
