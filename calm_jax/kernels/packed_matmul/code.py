"""What a code and a kernel know of each other, so that every code runs on every kernel.

A code holds a matrix of [inputs, outputs] in arrays that all have a column for each output. The
inputs come in *units* of 32, which fill whole 32-bit words at any width of field. A code says how
to decode one unit by elementwise operations, and a kernel supplies the words.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

UNIT = 32
RUN = 4  # units; the Pallas kernels take a run in each step
STEP = RUN * UNIT  # the inputs of a run
OCTET = 8  # inputs, whose terms `octet_sums` adds up


class Unit(Protocol):
    """32 inputs of some outputs. A *tile* has an entry per weight, and a *line* per output."""

    @property
    def k(self) -> Array:
        """The tile of each weight's place in the unit."""

    def words(self, array: Array, width: int) -> Array:
        """The tile of the words that hold each weight's field of `width` bits."""

    def line(self, array: Array, span: int) -> Array:
        """This unit's row of an array that has one for every `span` units, widened to 32 bits."""

    def spread(self, line: Array) -> Array:
        """A line as a tile."""

    def sum_before(self, function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
        """The sum of `function(*lines)` over the earlier units of this run."""


class Code(Protocol):
    """A pytree of arrays of [rows, outputs]."""

    @property
    def tile(self) -> int:
        """0, or the width of the tiles that its arrays are in, which only the CPU kernel reads."""

    @property
    def shape(self) -> tuple[int, int]:
        """The inputs, rounded up to whole units, and the outputs."""

    def rows(self, units: int) -> list[int]:
        """What each of its arrays has, for this many units."""

    def decode(self, unit: Unit) -> Array:
        """The unit's tile of float32 weights."""

    def octet_sums(self, x: Float[Array, "units 4 8"]) -> Float[Array, "units 4 outputs"]:
        """Σ x · weight over every 8 inputs, by elementwise operations that XLA fuses into one."""


def wide_dtype(array: Array) -> np.dtype:
    return np.dtype(np.int32 if np.issubdtype(array.dtype, np.integer) else np.float32)


def field(unit: Unit, array: Array, width: int) -> Array:
    """The tile of the fields that `pack_fields` put into `array`."""
    return (unit.words(array, width) >> (unit.k * width & 31)) & (2**width - 1)


def by_unit(array: Array, span: int, units: int) -> Array:
    """[units, 1, outputs] in 32 bits, from an array with a row for every `span` units."""
    return jnp.repeat(array.astype(wide_dtype(array)), span, 0)[:units, None]


def sums_before(terms: Int[Array, "units outputs"]) -> Int[Array, "units outputs"]:
    """Over the earlier units of each one's run. XLA's own `cumsum` is not vectorised on a CPU."""
    runs = jnp.pad(terms, [(0, -len(terms) % RUN), (0, 0)]).reshape(-1, RUN, terms.shape[1])
    sums = sum(runs[:, i, None] * (np.arange(RUN)[:, None] > i) for i in range(RUN - 1))
    return jnp.reshape(sums, (-1, terms.shape[1]))[: len(terms)]


def octet_words(array: Array, width: int) -> list[tuple[Int[Array, "units 4 outputs"], int]]:
    """For each place in an octet: the words that hold its field, and the bit at which it starts."""
    count = 32 // width  # fields in a word
    if count <= OCTET:
        words = array.reshape(-1, UNIT // OCTET, OCTET // count, array.shape[1])
        return [(words[:, :, j // count], j % count * width) for j in range(OCTET)]
    shifts = np.arange(0, 32, OCTET * width, dtype=np.int32)[:, None]
    words = (array[:, None] >> shifts).reshape(-1, UNIT // OCTET, array.shape[1])
    return [(words, j * width) for j in range(OCTET)]


def pack_fields(values: np.ndarray, width: int) -> np.ndarray:
    """Consecutive rows into int32 words, lowest bits first. Zeros fill the last unit.

    >>> hex(pack_fields(np.array([[1], [2], [3]]), 4)[0, 0])
    '0x321'
    """
    values = np.pad(values, [(0, -len(values) % UNIT), (0, 0)])
    count = 32 // width
    words = np.zeros((len(values) // count, values.shape[1]), np.uint32)
    for place in range(count):
        words |= values[place::count].astype(np.uint32) << (place * width)
    return words.view(np.int32)
