"""The product with a matrix whose rows are its outputs."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from calm_jax.core.mesh import target_device


def by_output_matmul(
    x: Float[Array, "*rows inputs"], matrix: Float[Array, "outputs inputs"]
) -> Float[Array, "*rows outputs"]:
    """`x @ matrix.T`, in float32.

    XLA:CPU repacks a product's right operand on every call, which for few rows costs more than the
    product. So the matrix goes on the left, and a barrier keeps XLA from swapping the two back.
    """
    if target_device().platform != "cpu":
        return jnp.einsum("...i,oi->...o", x, matrix, preferred_element_type=jnp.float32)
    contracted = ((1,), (x.ndim - 1,)), ((), ())
    product = lax.dot_general(matrix, x, contracted, preferred_element_type=jnp.float32)
    return jnp.moveaxis(lax.optimization_barrier(product), 0, -1)
