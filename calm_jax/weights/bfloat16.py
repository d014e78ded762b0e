"""Dense bfloat16 weights, held as the CPU kernel reads them."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from calm_jax.kernels.packed_matmul.api import some_outputs
from calm_jax.kernels.packed_matmul.bfloat16 import Bfloat16Code
from calm_jax.kernels.packed_matmul.xla import expand, take_outputs
from calm_jax.weights.packed import Packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Bfloat16(Packed):
    """XLA:CPU would widen a whole matrix of bfloat16 before it multiplies float32 by it."""

    code: Bfloat16Code

    @classmethod
    def encode(cls, matrix: Array | np.ndarray) -> Self:
        """From [inputs, outputs], which is rounded if it is wider."""
        bits = np.asarray(matrix, jnp.bfloat16).view(np.uint16)
        return cls(inputs=len(bits), code=Bfloat16Code.encode(bits))

    @property
    def outputs(self) -> int:
        return self.code.shape[1]

    def _product(self, x: Array, start: Array | int, size: int) -> Array:
        return some_outputs(x, self.code, start, size)

    def _vectors(self, outputs: Array) -> Array:
        return expand(take_outputs(self.code, outputs))[: self.inputs].T
