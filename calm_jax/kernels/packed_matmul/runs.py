"""What the Pallas kernels share: decoding one run of units from a code whose arrays are refs."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from calm_jax.kernels.packed_matmul.code import RUN, UNIT, Code

STEP = RUN * UNIT  # inputs


class Run(abc.ABC):
    """The `Unit` that `tiles` is at. A kernel says how it loads lines and makes tiles of them."""

    k: Array

    def __init__(self, index: Array) -> None:
        self._index, self._place = index, 0
        self._lines: dict[tuple[int, int], Array] = {}

    @abc.abstractmethod
    def load(self, ref: Any, row: Array) -> Array: ...

    @abc.abstractmethod
    def join(self, lines: list[Array]) -> Array:
        """The tile in which each line fills an equal share of the unit."""

    @abc.abstractmethod
    def count_ones(self, words: Array) -> Array: ...

    def tiles(self, code: Code) -> Iterator[Array]:
        """Each unit's weights. Those past the end of the matrix are zero."""
        units = code.shape[0] // UNIT
        for self._place in range(RUN):
            tile = code.decode(self)
            if 0 < units % RUN <= self._place:
                tile = jnp.where(self.k < (units - self._unit(self._place)) * UNIT, tile, 0.0)
            yield tile

    def words(self, array: Any, width: int) -> Array:
        first = self._unit(self._place) * width
        return self.join([self._load(array, first + i) for i in range(width)])

    def line(self, array: Any, span: int) -> Array:
        return self._line(array, span, self._place)

    def spread(self, line: Array) -> Array:
        return self.join([line])

    def sum_before(self, function: Callable[..., Array], arrays: Sequence[Any]) -> Array:
        terms = (function(*(self._line(a, 1, p) for a in arrays)) for p in range(self._place))
        return sum(terms, self.line(arrays[0], 1) * 0)

    def _unit(self, place: int) -> Array:
        return self._index * RUN + place

    def _load(self, ref: Any, row: Array) -> Array:
        return self.load(ref, jnp.minimum(row, ref.shape[0] - 1))

    def _line(self, ref: Any, span: int, place: int) -> Array:
        key = id(ref), 0 if span % RUN == 0 or ref.shape[0] == 1 else place
        if key not in self._lines:
            self._lines[key] = self._load(ref, lax.div(self._unit(place), span))
        return self._lines[key]
