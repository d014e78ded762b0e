"""Products with a matrix in a fixed-width code, which is decoded a tile at a time."""

from calm_jax.kernels.packed_matmul.api import (
    PACKED_MATMUL,
    Implementation,
    packed_matmul,
)
from calm_jax.kernels.packed_matmul.lossless import LosslessCode
from calm_jax.kernels.packed_matmul.low_bit import LowBitCode

__all__ = [
    "PACKED_MATMUL",
    "Implementation",
    "LosslessCode",
    "LowBitCode",
    "packed_matmul",
]
