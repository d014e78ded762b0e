"""GPTQ (Frantar et al., 2023): each input's rounding error is made up for by the later inputs.

Alone it gains little where a few inputs are far larger than the rest, since the others cannot make
up for those. So the inputs are scaled first, as in AWQ, and each group's range is searched.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from calm_jax.compress.moments import Moments
from calm_jax.compress.rounding import Grid, LowBitFormat, input_scales
from calm_jax.weights import LowBit

DAMPING = 0.1  # of each input's own square. The mean square would be that of the few largest.
_EXPONENT = 0.5
_FLOOR = 1e-3  # of the median square, so that a silent input is damped too
_BLOCK = 64  # inputs whose errors reach the later ones in one product


def gptq(
    matrix: Float[np.ndarray, "inputs outputs"], moments: Moments, format: LowBitFormat
) -> LowBit:
    """Rounds from the largest input to the smallest (act-order), on grids that are chosen first."""
    integers, steps, zeros, scales = jax.device_get(_gptq(matrix, moments.gram, format))
    return format.pack(integers, steps, zeros, input_scales=scales.astype(jnp.bfloat16))


@functools.partial(jax.jit, static_argnums=2)
def _gptq(matrix: Array, gram: Array, format: LowBitFormat) -> tuple[Array, ...]:
    matrix, squares = matrix.astype(jnp.float32), jnp.diag(gram)
    scales = input_scales(jnp.sqrt(squares), matrix, _EXPONENT)
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(squares > 0, squares, jnp.nan)), nan=1)
    hessian = (
        (gram / typical + jnp.diag(DAMPING * (squares / typical + _FLOOR))) * scales * scales.T
    )
    order = jnp.argsort(-jnp.diag(hessian))
    factor, back = _inverse_factor(hessian[order][:, order]), jnp.argsort(order)

    # What an error costs once the later inputs have made up for it.
    costs, _ = format.grouped(jnp.diag(factor)[back, None] ** -2)
    groups, real = format.grouped(matrix / scales)
    grid = format.search(groups, real, lambda errors: jnp.sum(costs * errors**2, 1, keepdims=True))
    integers = _solve((matrix / scales)[order], factor, grid, order // groups.shape[1])
    return integers[back].astype(jnp.uint8), grid.scales[:, 0], grid.zeros[:, 0], scales[:, 0]


def _inverse_factor(hessian: Array) -> Array:
    """The upper triangular U with UᵀU = H⁻¹, found without inverting H itself."""
    upper = jnp.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]  # H = RRᵀ, so U = R⁻¹
    return jax.scipy.linalg.solve_triangular(upper, jnp.eye(len(hessian)), lower=False)


def _solve(matrix: Array, factor: Array, grid: Grid, groups: Array) -> Array:
    """The integers of `matrix`, whose rows are in these `groups` of `grid`."""
    inputs, outputs = matrix.shape
    filler, count = (0, -inputs % _BLOCK), -(-inputs // _BLOCK)
    blocks = jnp.pad(matrix, [filler, (0, 0)]).reshape(count, _BLOCK, outputs)
    groups = jnp.pad(groups, filler).reshape(count, _BLOCK)
    # Row i: how much of input i's error each later input takes over.
    shares = jnp.pad(jnp.triu(factor / jnp.diag(factor)[:, None], 1), filler)
    shares = shares.reshape(count, _BLOCK, count, _BLOCK)

    def one_block(errors: Array, index: Array) -> tuple[Array, Array]:
        """Earlier blocks' errors arrive in one product, and the block's own a row at a time."""
        arriving = shares[:, :, index]
        weights = blocks[index] - jnp.einsum("gij,gio->jo", arriving, errors, precision="highest")

        def one_input(own: Array, row: Array) -> tuple[Array, Array]:
            weight = weights[row] - jnp.dot(arriving[index, :, row], own, precision="highest")
            group = groups[index, row]
            levels = Grid(grid.scales[group, 0], grid.zeros[group, 0], grid.top)
            integers = levels.integers(weight)
            return own.at[row].set(weight - levels.values(integers)), integers

        own, integers = lax.scan(one_input, jnp.zeros_like(weights), jnp.arange(_BLOCK))
        return errors.at[index].set(own), integers

    _, integers = lax.scan(one_block, jnp.zeros_like(blocks), jnp.arange(count))
    return integers.reshape(-1, outputs)[:inputs]
