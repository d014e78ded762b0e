"""Round-to-nearest, and the grids that GPTQ and AWQ round to as well."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from calm_jax.errors import InputError
from calm_jax.kernels.packed_matmul.code import UNIT
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS
from calm_jax.weights import LowBit

_OUTPUTS_AT_ONCE = 8192
_SHARES = 18
_QUIETEST = 1e-4  # of an input's size or its weights, as a share of the largest


class Grid(NamedTuple):
    """The levels of each group and output: (integer − zero) · scale."""

    scales: Float[Array, "*groups 1 outputs"]
    zeros: Float[Array, "*groups 1 outputs"]
    top: int

    def integers(self, weights: Array) -> Array:
        return jnp.clip(jnp.round(weights / self.scales) + self.zeros, 0, self.top)

    def values(self, integers: Array) -> Array:
        return (integers - self.zeros) * self.scales


@dataclasses.dataclass(frozen=True)
class LowBitFormat:
    """How many bits a weight gets, and how many consecutive inputs share a grid."""

    bits: int = 4
    group_size: int = 128

    def __post_init__(self) -> None:
        if self.bits not in WIDTHS:
            raise InputError(f"A weight takes 2, 3, 4 or 8 bits, not {self.bits}.")
        if self.group_size < 1 or self.group_size % UNIT:
            raise InputError(f"`group_size` must be a multiple of {UNIT}, not {self.group_size}.")

    def size(self, inputs: int) -> int:
        return min(self.group_size, inputs + -inputs % UNIT)

    def grouped(self, matrix: Array) -> tuple[Float[Array, "groups size outputs"], Array]:
        """Zeros fill the last group, and the mask says which inputs are real."""
        size = self.size(len(matrix))
        padded = jnp.pad(matrix.astype(jnp.float32), [(0, -len(matrix) % size), (0, 0)])
        real = jnp.arange(len(padded)) < len(matrix)
        return padded.reshape(-1, size, matrix.shape[1]), real.reshape(-1, size, 1)

    def fit(
        self,
        groups: Float[Array, "*groups size outputs"],
        real: Bool[Array, "*groups size 1"],
    ) -> Grid:
        """Grids over each group's whole range. Zero and constant groups are exact."""
        low = jnp.where(real, groups, jnp.inf).min(-2, keepdims=True)
        high = jnp.where(real, groups, -jnp.inf).max(-2, keepdims=True)
        bottom, top = jnp.minimum(low, 0), 2**self.bits - 1
        # Rounded up to bfloat16 now, so that the integers suit the scale that is stored.
        steps = lax.reduce_precision((jnp.maximum(high, 0) - bottom) / top * 1.004, 8, 7)
        scales = jnp.where(low == high, jnp.abs(low), steps)
        scales = jnp.where(scales > 0, scales, 1)
        return Grid(scales, jnp.round(-bottom / scales), top)

    def search(
        self,
        groups: Float[Array, "groups size outputs"],
        real: Bool[Array, "groups size 1"],
        cost: Callable[[Array], Float[Array, "groups 1 outputs"]],
    ) -> Grid:
        """For each group, the grid whose rounding errors have the least `cost`.

        It tries several shares of the group's range, each with the two nearest zero points.
        """
        whole = self.fit(groups, real)
        middles = (
            groups.min(1, keepdims=True, initial=0) + groups.max(1, keepdims=True, initial=0)
        ) / 2

        def scored(grid: Grid) -> tuple[Array, ...]:
            return cost(grid.values(grid.integers(groups)) - groups), grid.scales, grid.zeros

        def better(best: tuple[Array, ...], trial: Array) -> tuple[tuple[Array, ...], None]:
            scales = lax.reduce_precision(whole.scales * trial[0], 8, 7)
            zeros = jnp.floor(whole.top / 2 - middles / scales) + trial[1]
            new = scored(Grid(scales, zeros.clip(0, whole.top), whole.top))
            is_better = new[0] < best[0]
            return tuple(jnp.where(is_better, *both) for both in zip(new, best, strict=True)), None

        shares = np.linspace(1.06, 1.06 - 1.36 / self.bits, _SHARES)  # fewer bits clip more
        trials = jnp.array(list(itertools.product(shares, (0, 1))), jnp.float32)
        (_, scales, zeros), _ = lax.scan(better, scored(whole), trials)
        return Grid(scales, zeros, whole.top)

    def pack(
        self,
        integers: np.ndarray,
        scales: np.ndarray,
        zeros: np.ndarray,
        input_scales: np.ndarray | None = None,
    ) -> LowBit:
        """The scales stay float32 only if a constant group needs that."""
        narrow = scales.astype(jnp.bfloat16)
        scales = narrow if np.array_equal(narrow.astype(np.float32), scales) else scales
        size = self.size(len(integers))
        return LowBit.from_integers(
            integers, scales, zeros, bits=self.bits, group_size=size, input_scales=input_scales
        )


def input_scales(sizes: Float[Array, "inputs"], matrix: Array, exponent: Array | float) -> Array:
    """[inputs, 1] in bfloat16. An input is multiplied by its own, and its weights divided.

    A group's weights share a step. Dividing makes it finer for an input of a large size, by this
    `exponent`, and for one whose weights are small, by the square root.
    """

    def relative(x: Array) -> Array:
        x = jnp.maximum(x / jnp.where(x.max() > 0, x.max(), 1), _QUIETEST)
        return x / jnp.sqrt(x.min())

    spread = jnp.sqrt(jnp.mean(matrix**2, 1))
    scales = relative(sizes) ** -exponent * relative(spread) ** 0.5
    return lax.reduce_precision(scales, 8, 7)[:, None]


def flat(integers: Array, grid: Grid, inputs: int) -> tuple[Array, Array, Array]:
    """What `LowBitFormat.pack` takes, from groups."""
    rows = integers.reshape(-1, integers.shape[-1])[:inputs]
    return rows.astype(jnp.uint8), grid.scales[:, 0], grid.zeros[:, 0]


@functools.partial(jax.jit, static_argnums=1)
def _round(matrix: Array, format: LowBitFormat) -> tuple[Array, Array, Array]:
    groups, real = format.grouped(matrix)
    grid = format.fit(groups, real)
    return flat(grid.integers(groups), grid, len(matrix))


def round_to_nearest(matrix: Float[np.ndarray, "inputs outputs"], format: LowBitFormat) -> LowBit:
    """Rounds each weight by itself.

    >>> matrix = np.array([[0.0], [1.0], [2.2], [3.0]])
    >>> round_to_nearest(matrix, LowBitFormat(bits=2)).materialize().T
    Array([[0.       , 1.0078125, 2.015625 , 3.0234375]], dtype=float32)
    """
    firsts = range(0, matrix.shape[1], _OUTPUTS_AT_ONCE)
    parts = [jax.device_get(_round(matrix[:, i : i + _OUTPUTS_AT_ONCE], format)) for i in firsts]
    return format.pack(*(np.concatenate(arrays, 1) for arrays in zip(*parts, strict=True)))
