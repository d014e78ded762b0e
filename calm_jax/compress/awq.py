"""AWQ (Lin et al., 2024): the weights of large inputs are scaled up before they are rounded.

The inverse scales stay with the matrix, and multiply its input. So each matrix has its own,
whatever comes before it, be that attention with shared KV heads or the activation inside a head.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from calm_jax.compress.moments import Moments, squared_output
from calm_jax.compress.rounding import LowBitFormat, flat, input_scales
from calm_jax.weights import LowBit

_EXPONENTS = np.linspace(0, 1, 21, dtype=np.float32)


def awq(
    matrix: Float[np.ndarray, "inputs outputs"], moments: Moments, format: LowBitFormat
) -> LowBit:
    """Searches the exponent s of (mean |x|)ˢ, and then the range of each group."""
    integers, steps, zeros, scales = jax.device_get(_search(matrix, moments, format))
    return format.pack(integers, steps, zeros, input_scales=scales.astype(jnp.bfloat16))


@functools.partial(jax.jit, static_argnums=2)
def _search(matrix: Array, moments: Moments, format: LowBitFormat) -> tuple[Array, ...]:
    matrix = matrix.astype(jnp.float32)
    inverse_scales = functools.partial(input_scales, jnp.asarray(moments.magnitudes), matrix)

    def error(exponent: Array) -> Array:
        groups, real = format.grouped(matrix / inverse_scales(exponent))
        grid = format.fit(groups, real)
        rounded = grid.values(grid.integers(groups)).reshape(-1, matrix.shape[1])[: len(matrix)]
        return squared_output(rounded * inverse_scales(exponent) - matrix, moments.gram)

    inverse = inverse_scales(jnp.asarray(_EXPONENTS)[lax.map(error, _EXPONENTS).argmin()])
    groups, real = format.grouped(matrix / inverse)
    count, size, _ = groups.shape
    gram = jnp.pad(inverse * moments.gram * inverse.T, (0, count * size - len(matrix)))
    blocks = jnp.einsum("gigj->gij", gram.reshape(count, size, count, size))

    def cost(errors: Array) -> Array:
        return jnp.sum(errors * jnp.matmul(blocks, errors, precision="highest"), 1, keepdims=True)

    grid = format.search(groups, real, cost)
    return *flat(grid.integers(groups), grid, len(matrix)), inverse[:, 0]
