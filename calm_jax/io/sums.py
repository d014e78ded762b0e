"""Checksums of arrays, which do not depend on how the arrays are split over devices.

Each is Σᵢ (2i + 1)·wordᵢ modulo 2³². The factors are odd, so any change to one word changes it.
The devices compute it where the arrays lie, in one pass, so a save waits for no transfer.
"""

import math
from collections.abc import Mapping

import jax
import numpy as np
from jax import lax

from calm_jax.core.sharding import replicated_like


def array_sums(arrays: Mapping[str, jax.Array | np.ndarray]) -> jax.Array | np.ndarray:
    """In the order of the names. Arrays on the host stay there."""
    ordered = [arrays[name] for name in sorted(arrays)]
    if not isinstance(ordered[0], jax.Array):
        return np.array([_on_host(np.asarray(array)) for array in ordered], np.uint32)
    return jax.jit(_on_devices, out_shardings=replicated_like(ordered[0]))(ordered)


def _on_host(array: np.ndarray) -> np.uint32:
    words = array.ravel().view(f"u{array.itemsize}")
    factors = np.arange(words.size, dtype=np.uint32) * np.uint32(2) + np.uint32(1)
    return np.multiply(factors, words, out=factors).sum(dtype=np.uint32)


def _on_devices(arrays: list[jax.Array]) -> jax.Array:
    def checksum(array: jax.Array) -> jax.Array:
        words = lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))
        factors: jax.Array | np.uint32 = np.uint32(1)
        for axis in range(array.ndim):  # flattening would gather a split axis
            stride = np.uint32(2 * math.prod(array.shape[axis + 1 :]) % 2**32)
            factors = factors + stride * lax.broadcasted_iota(np.uint32, array.shape, axis)
        return (factors * words).sum(dtype=np.uint32)

    return jax.numpy.stack([checksum(array) for array in arrays])
