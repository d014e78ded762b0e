"""The product by the C++ kernel in cpu.cc, which reads a code in tiles."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul.bfloat16 import Bfloat16Code
from calm_jax.kernels.packed_matmul.code import UNIT, Code
from calm_jax.kernels.packed_matmul.lossless import LosslessCode
from calm_jax.kernels.packed_matmul.low_bit import LowBitCode
from calm_jax.kernels.packed_matmul.patches import Patches
from calm_jax.kernels.packed_matmul.tiles import in_tiles

# As `Format` in kernels.h numbers them.
_FORMATS: list[type[Code]] = [LowBitCode, LosslessCode, Bfloat16Code]


def matmul(
    x: Float[Array, "rows inputs"], size: int, code: Code, start: Array, patches: Patches | None
) -> Float[Array, "rows size"]:
    _check(code, -(-x.shape[1] // UNIT))
    positions, weights = patches or (np.zeros(0, np.int32), np.zeros(0, np.uint16))
    chex.assert_equal_shape([positions, weights])
    result = jax.ShapeDtypeStruct((len(x), size), jnp.float32)
    return jax.ffi.ffi_call("calm_packed_matmul", result, vmap_method="sequential")(
        x.astype(jnp.float32),
        start,
        positions,
        weights,
        *jax.tree.leaves(in_tiles(code, library.require().tile)),
        format=np.int64(_FORMATS.index(type(code))),
        bits=np.int64(getattr(code, "bits", 16)),
        group_size=np.int64(getattr(code, "group_size", UNIT)),
    )


def _check(code: Code, units: int) -> None:
    """The kernel trusts the arrays' sizes, and a file may have any."""
    arrays, outputs = jax.tree.leaves(code), code.shape[1]
    chex.assert_shape(arrays, [(rows, outputs) for rows in code.rows(units)])
    if isinstance(code, LowBitCode):
        chex.assert_is_divisible(code.group_size, UNIT)
        chex.assert_type([*code.planes, code.zeros], [*[jnp.int32] * len(code.planes), jnp.uint8])
        chex.assert_equal(code.scales.dtype.name in ("float32", "bfloat16", "float16"), True)
    else:
        chex.assert_type(arrays, [*[jnp.int32] * 5, jnp.uint8][: len(arrays)])
