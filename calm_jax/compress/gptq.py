"""GPTQ (Frantar et al., 2023): each input's rounding error is made up for by the later inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from calm_jax.compress.moments import Moments
from calm_jax.compress.rounding import Format, Grid, flat
from calm_jax.weights import LowBit

DAMPING = 0.01  # of the mean of the diagonal


def gptq(matrix: Float[np.ndarray, "inputs outputs"], moments: Moments, format: Format) -> LowBit:
    """Inputs go from the largest to the smallest (act-order), and are grouped in that order."""
    order = np.argsort(-np.diag(moments.gram), kind="stable").astype(np.int32)
    gram = moments.gram[np.ix_(order, order)]
    # Rounding can leave a wide, nearly singular Gram matrix without a Cholesky factor.
    for damping in DAMPING, 10 * DAMPING, 100 * DAMPING:
        if np.isfinite(factor := _inverse_factor(gram, damping)).all():
            break
    return format.pack(*_solve(matrix[order], factor, format), order=order)


@jax.jit
def _inverse_factor(gram: Array, damping: float) -> Array:
    """The upper triangular U with UᵀU = H⁻¹, found without inverting H itself."""
    mean, identity = jnp.diag(gram).mean(), jnp.eye(len(gram))
    damped = gram / jnp.where(mean > 0, mean, 1) + damping * identity
    upper = jnp.linalg.cholesky(damped[::-1, ::-1])[::-1, ::-1]  # H = RRᵀ, so U = R⁻¹
    return jax.scipy.linalg.solve_triangular(upper, identity, lower=False)


@functools.partial(jax.jit, static_argnums=2)
def _solve(matrix: Array, factor: Array, format: Format) -> tuple[Array, Array, Array]:
    groups, real = format.grouped(matrix)
    count, size, _ = groups.shape
    # Row i: how much of input i's error each later input takes over.
    shares = jnp.pad(
        jnp.triu(factor / jnp.diag(factor)[:, None], 1), (0, count * size - len(matrix))
    )
    shares = shares.reshape(count, size, count, size)

    def one_group(errors: Array, index: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        """Earlier groups' errors arrive in one product, and the group's own a row at a time."""
        arriving = shares[:, :, index]
        weights = groups[index] - jnp.einsum("gij,gio->jo", arriving, errors, precision="highest")
        grid = format.fit(weights, real[index])

        def one_input(own: Array, row: Array) -> tuple[Array, Array]:
            weight = weights[row] - jnp.dot(arriving[index, :, row], own, precision="highest")
            integers = grid.integers(weight)
            return own.at[row].set(weight - grid.values(integers)[0]), integers[0]

        own, integers = lax.scan(one_input, jnp.zeros_like(weights), jnp.arange(size))
        return errors.at[index].set(own), (integers, grid.scales, grid.zeros)

    _, solved = lax.scan(one_group, jnp.zeros_like(groups), jnp.arange(count))
    integers, scales, zeros = solved
    return flat(integers, Grid(scales, zeros, 2**format.bits - 1), len(matrix))
