"""Weights rounded to a few bits, by any method."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from calm_jax._util.types import JsonObject
from calm_jax.kernels.packed_matmul import LowBitCode
from calm_jax.kernels.packed_matmul.api import some_outputs
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS
from calm_jax.kernels.packed_matmul.xla import expand, take_outputs
from calm_jax.weights.packed import Packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LowBit(Packed):
    """A `LowBitCode` of inputs that may have been scaled, and then put in another order.

    Attributes:
        input_scales: What `x` is multiplied by first. They undo a scaling of the weights.
        order: The input that each row of the code stands for. Some GPTQ models have one.
    """

    code: LowBitCode
    input_scales: Float[Array, "inputs"] | None = None
    order: Int[Array, "inputs"] | None = None

    @classmethod
    def from_integers(
        cls,
        integers: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray,
        *,
        bits: int,
        group_size: int,
        **options: PyTree,
    ) -> Self:
        """From [inputs, outputs], and a scale and a zero point for each of [groups, outputs]."""
        arrays = np.asarray(integers), np.asarray(scales), np.asarray(zeros)
        code = LowBitCode.encode(*arrays, bits, group_size)
        return cls(inputs=len(integers), code=code, **options)

    @classmethod
    def from_stored(cls, arrays: PyTree, settings: JsonObject) -> Self:
        bits, group_size = settings["bits"], settings["group_size"]
        planes = tuple(arrays[f"code.planes.{i}"] for i in range(len(WIDTHS[bits])))
        return cls(
            code=LowBitCode(planes, arrays["code.scales"], arrays["code.zeros"], bits, group_size),
            input_scales=arrays.get("input_scales"),
            order=arrays.get("order"),
            inputs=settings["inputs"],
            is_table=settings["is_table"],
        )

    def settings(self) -> JsonObject:
        sizes = {"bits": self.code.bits, "group_size": self.code.group_size}
        return {"inputs": self.inputs, "is_table": self.is_table, **sizes}

    @property
    def outputs(self) -> int:
        return self.code.shape[1]

    def _product(self, x: Array, start: Array | int, size: int) -> Array:
        if self.input_scales is not None:
            x = x * self.input_scales.astype(x.dtype)
        if self.order is not None:
            x = x.at[:, self.order].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return some_outputs(x, self.code, start, size)

    def _vectors(self, outputs: Array) -> Array:
        matrix = expand(take_outputs(self.code, outputs))[: self.inputs]
        if self.order is not None:
            matrix = matrix[jnp.argsort(self.order)]
        return matrix.T if self.input_scales is None else matrix.T * self.input_scales
