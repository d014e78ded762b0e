"""bfloat16 weights in a fixed-width code, bit for bit."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PyTree, UInt16

from calm_jax._util.types import JsonObject
from calm_jax.kernels.packed_matmul import LosslessCode
from calm_jax.kernels.packed_matmul.api import some_outputs
from calm_jax.kernels.packed_matmul.patches import AT_ONCE, Patches
from calm_jax.kernels.packed_matmul.xla import expand, take_outputs
from calm_jax.weights.packed import Packed, bfloat16_bits, rounded_up

_OUTPUTS_AT_ONCE = 2048  # while encoding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Lossless(Packed):
    """A `LosslessCode`, and a *patch* for each of the few weights that it cannot hold.

    >>> matrix = jnp.array([[1.5, -0.0], [3e-30, jnp.inf]], jnp.bfloat16)
    >>> Lossless.encode(matrix).materialize().tolist() == matrix.tolist()
    True
    """

    code: LosslessCode
    positions: Int[Array, "patches"]  # output · inputs + input, rising; then past the end
    patches: UInt16[Array, "patches"]

    @classmethod
    def encode(cls, matrix: Array | np.ndarray) -> Self:
        """From [inputs, outputs]. Weights that are not bfloat16 numbers are refused."""
        bits, codes, found = bfloat16_bits(matrix), [], []
        for first in range(0, bits.shape[1], _OUTPUTS_AT_ONCE):
            part = np.ascontiguousarray(bits[:, first : first + _OUTPUTS_AT_ONCE])
            code, lacking = LosslessCode.encode(part)
            codes.append(code)
            found.append(first * len(bits) + np.flatnonzero(lacking.T))
        positions = np.concatenate(found).astype(np.int32)
        room = rounded_up(len(positions), 1)
        filler = 0, min(room - len(positions), -len(positions) % AT_ONCE)
        arrays: PyTree = {
            "code": jax.tree.map(lambda *parts: np.concatenate(parts, 1), *codes),
            "positions": np.pad(positions, filler, constant_values=bits.size),
            "patches": np.pad(bits[positions % len(bits), positions // len(bits)], filler),
        }
        return cls(inputs=len(bits), **arrays)

    @classmethod
    def from_stored(cls, arrays: PyTree, settings: JsonObject) -> Self:
        planes = tuple(arrays[f"code.planes.{i}"] for i in range(3))
        code = LosslessCode(
            arrays["code.fractions"], planes, arrays["code.escapes"], arrays["code.bases"]
        )
        return cls(
            code=code,
            positions=arrays["positions"],
            patches=arrays["patches"],
            inputs=settings["inputs"],
            is_table=settings["is_table"],
        )

    def settings(self) -> JsonObject:
        return {"inputs": self.inputs, "is_table": self.is_table}

    @property
    def outputs(self) -> int:
        return self.code.shape[1]

    def _product(self, x: Array, start: Array | int, size: int) -> Array:
        return some_outputs(x, self.code, start, size, Patches(self.positions, self.patches))

    def _vectors(self, outputs: Array) -> Array:
        ordered = jnp.sort(outputs)  # so that each patch can look for its output
        wide = expand(take_outputs(self.code, ordered))[: self.inputs]
        bits = (lax.bitcast_convert_type(wide, jnp.uint32) >> 16).astype(jnp.uint16).T
        output, input_ = jnp.divmod(self.positions, self.inputs)
        row = jnp.searchsorted(ordered, output)
        row = jnp.where(ordered.at[row].get(mode="clip") == output, row, len(outputs))
        bits = bits.at[row, input_].set(self.patches, mode="drop")
        return lax.bitcast_convert_type(bits[jnp.searchsorted(ordered, outputs)], jnp.bfloat16)
