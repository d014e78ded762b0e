"""The product after expanding the whole matrix. It saves no memory, and measures the others."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from calm_jax.kernels.packed_matmul.code import Code
from calm_jax.kernels.packed_matmul.xla import expand


def matmul(x: Float[Array, "rows inputs"], code: Code) -> Float[Array, "rows outputs"]:
    return jnp.dot(x.astype(jnp.float32), expand(code), precision="highest")
