"""bfloat16 in about 11.3 bits: a byte for the sign and the fraction, and 3 bits for the exponent.

The 3 bits name one of the 7 exponents above the output's base, or are 0 for an *escape*. A run of
128 weights has one word, whose 4-bit fields give its first 8 escapes one of 15 more exponents. An
escape finds its field by counting the escapes before it, so decoding needs no branch and no table.
The few weights that fit neither decode as zero, and are the caller's to add.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt8

from calm_jax.kernels.packed_matmul.code import (
    OCTET,
    RUN,
    UNIT,
    Unit,
    by_unit,
    field,
    octet_words,
    pack_fields,
    sums_before,
)

WINDOW = 7
SLOTS = 8
# An escape's field is 1 to 12 for the exponents up to the base, and 13 to 15 above the window.
BELOW, _ABOVE = 12, 3
_SIGN_AND_FRACTION = np.uint32(0x807F0000).view(np.int32).item()


def _escaped(first: Array, second: Array, third: Array) -> Array:
    return (first | second | third) ^ -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LosslessCode:
    fractions: Int[Array, "inputs/4 outputs"]  # with the signs
    planes: tuple[Int[Array, "inputs/32 outputs"], ...]  # the 3 bits, lowest first
    escapes: Int[Array, "inputs/128 outputs"]
    bases: UInt8[Array, "1 outputs"]
    tile: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def encode(cls, bits: np.ndarray) -> tuple[Self, np.ndarray]:
        """The code of uint16 patterns [inputs, outputs], and the mask of those that it lacks."""
        inputs, outputs = bits.shape
        exponents = (bits >> 7 & 255).astype(np.int16)
        bases = _best_bases(exponents)
        filler = [(0, -inputs % (RUN * UNIT)), (0, 0)]
        offsets = np.pad(exponents - bases, filler, constant_values=1)
        inside = (offsets >= 1) & (offsets <= WINDOW)
        run, place, output = np.nonzero(~inside.reshape(-1, RUN * UNIT, outputs))
        row = run * RUN * UNIT + place
        ranks = (~inside).reshape(-1, RUN * UNIT, outputs).cumsum(1, np.uint8)[run, place, output]
        slots = offsets[row, output] + BELOW
        slots = np.where(slots > BELOW, slots - WINDOW, slots)
        fits = (ranks <= SLOTS) & (slots >= 1) & (slots <= BELOW + _ABOVE)
        escapes = np.zeros((len(offsets) // (RUN * UNIT), outputs), np.uint32)
        shifted = slots[fits].astype(np.uint32) << 4 * (ranks[fits] - 1)
        np.bitwise_or.at(escapes, (run[fits], output[fits]), shifted)
        lacking = np.zeros(offsets.shape, bool)
        lacking[row[~fits], output[~fits]] = True
        codes = np.where(inside, offsets, 0)[:inputs]
        # Whatever fills the last unit is an escape without a field, and so zero.
        arrays = (
            pack_fields(bits >> 8 & 128 | bits & 127, 8),
            tuple(pack_fields(codes >> plane & 1, 1) for plane in range(3)),
            escapes.view(np.int32),
            bases.astype(np.uint8)[None],
        )
        return cls(*arrays), lacking[:inputs] & (bits != 0)  # type: ignore[arg-type]

    @property
    def shape(self) -> tuple[int, int]:
        units, outputs = self.planes[0].shape
        return units * UNIT, outputs

    def rows(self, units: int) -> list[int]:
        return [units * UNIT // 4, units, units, units, -(-units // RUN), 1]

    def decode(self, unit: Unit) -> Array:
        k, planes = unit.k, [unit.line(plane, 1) for plane in self.planes]
        low, middle, high = (unit.spread(plane) >> k & 1 for plane in planes)
        code = low + 2 * middle + 4 * high
        earlier = unit.sum_before(lambda *rows: lax.population_count(_escaped(*rows)), self.planes)
        rank = unit.spread(earlier)
        rank += lax.population_count(unit.spread(_escaped(*planes)) << (31 - k))
        slot = unit.spread(unit.line(self.escapes, RUN)) >> (4 * (rank - 1) & 31) & 15
        base = unit.spread(unit.line(self.bases, self.shape[0] // UNIT))
        slot = jnp.where(rank <= SLOTS, slot, 0)
        return _weight(code, slot, base, field(unit, self.fractions, 8) << 24)

    def octet_sums(self, x: Array) -> Array:
        """Only an octet's first weight counts escapes. After that, each shifts its field out."""
        escaped, shift = _escaped(*self.planes), lax.shift_right_logical  # by 32 or more, to zero
        below = (1 << np.arange(0, UNIT, OCTET, dtype=np.int32)[:, None]) - 1
        earlier = sums_before(lax.population_count(escaped))[:, None]
        slots = shift(by_unit(self.escapes, RUN, len(x)), 4 * earlier)
        slots = shift(slots, 4 * lax.population_count(escaped[:, None] & below))
        planes = [octet_words(plane, 1)[0][0] << i for i, plane in enumerate(self.planes)]
        base, total = self.bases.astype(jnp.int32), jnp.float32(0)
        for place, (words, start) in enumerate(octet_words(self.fractions, 8)):
            low, middle, high = (plane & 1 << place + i for i, plane in enumerate(planes))
            code = (low | middle | high) >> place
            total += x[..., place, None] * _weight(code, slots & 15, base, words << 24 - start)
            slots = jnp.where(code == 0, shift(slots, 4), slots)
        return total


def _weight(code: Array, slot: Array, base: Array, top_byte: Array) -> Array:
    far = slot - BELOW + jnp.where(slot > BELOW, WINDOW, 0)
    exponent = base + jnp.where(code == 0, far, code)
    # The arithmetic shift leaves the sign on top and the fraction in its place.
    bits = (top_byte >> 8) & _SIGN_AND_FRACTION | exponent << 23
    return lax.bitcast_convert_type(jnp.where((code | slot) != 0, bits, 0), jnp.float32)


def _best_bases(exponents: np.ndarray) -> np.ndarray:
    """For each output, the exponent under the window that holds the most of its weights."""
    outputs = exponents.shape[1]
    keys = exponents + 256 * np.arange(outputs)
    totals = np.bincount(keys.ravel(), minlength=256 * outputs).reshape(outputs, 256).cumsum(1)
    return (totals[:, WINDOW:] - totals[:, :-WINDOW]).argmax(1).astype(np.int16)
