"""How a GPU's thread decodes its share of a run of 128 inputs, for each code."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from calm_jax.kernels.packed_matmul.bfloat16 import Bfloat16Code
from calm_jax.kernels.packed_matmul.code import OCTET, RUN, STEP, UNIT, Code
from calm_jax.kernels.packed_matmul.lossless import BELOW, SLOTS, WINDOW, LosslessCode
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS, LowBitCode
from calm_jax.kernels.warps import fields
from calm_jax.kernels.warps.instructions import count_ones, permute, select_bits, word, word_of_lane
from calm_jax.kernels.warps.memory import load, prefetch
from calm_jax.kernels.warps.threads import Operand, Register, Thread, register

OWN_OUTPUTS = 4  # of a quad

_NIBBLES, _BYTES = 0x11111111, 0x01010101  # repeat a number in each


class Stretch(NamedTuple):
    """A member's weights for some inputs that share a scale."""

    first: Register  # its octets begin at this input, plus each of the `steps`
    steps: range
    weights: list[list[Register]]  # for each output, the octets one after another
    scales: list[Register] | None = None


class _Run(NamedTuple):
    """Loads a quad's words. Past the matrix, where x is zero, it repeats the last row."""

    number: Array
    column: Register
    units: int  # of the matrix

    def words(self, array: Array, per_unit: int, row: Operand, plus: int = 0) -> list[Register]:
        """Row `row + plus` of this run, in an array that has `per_unit` rows for each unit."""
        row = self.number * RUN * per_unit + row
        if self.units % RUN:
            return self.line(array, row + plus)
        return load(array, (row, self.column), OWN_OUTPUTS, [plus, 0])

    def line(self, array: Array, row: Operand) -> list[Register]:
        return load(array, (jnp.minimum(row, array.shape[0] - 1), self.column), OWN_OUTPUTS)


def decode_run(code: Code, index: Array, column: Register, thread: Thread) -> Iterator[Stretch]:
    """Of the outputs from `column` on. The code's arrays are refs."""
    run = _Run(index, column, code.shape[0] // UNIT)
    if isinstance(code, LowBitCode):
        return _low_bit(code, run, thread)
    if isinstance(code, LosslessCode):
        return _lossless(code, run, thread)
    assert isinstance(code, Bfloat16Code)
    return _bfloat16(code, run, thread)


def prefetch_run(code: Code, index: Array, column: Register, thread: Thread) -> None:
    """A warp's outputs fill one line of the cache in each row, so each lane asks for a row."""
    for array, rows in zip(jax.tree.leaves(code), code.rows(RUN), strict=True):
        if array.dtype == jnp.int32:
            row = index * rows + jnp.minimum(thread.lane, rows - 1)
            prefetch(array, (jnp.minimum(row, array.shape[0] - 1), column))


def _bfloat16(code: Bfloat16Code, run: _Run, thread: Thread) -> Iterator[Stretch]:
    first = run.number * STEP + thread.member * OCTET
    for step in range(0, STEP, UNIT):
        rows = [run.words(code.pairs, 16, 4 * thread.member, step // 2 + i) for i in range(4)]
        weights = [fields.pairs_as_octet(pairs) for pairs in zip(*rows, strict=True)]
        yield Stretch(first, range(step, step + 1), weights)


def _low_bit(code: LowBitCode, run: _Run, thread: Thread) -> Iterator[Stretch]:
    """A member takes an octet of every unit."""
    units_per_group = code.group_size // UNIT
    span = math.gcd(units_per_group, RUN)
    first = run.number * STEP + thread.member * OCTET

    def octets(unit: int, plane: Array, width: int) -> list[list[Register]]:
        return fields.octets(
            lambda row, plus: run.words(plane, width, row, unit * width + plus),
            thread.member,
            width,
        )

    for start in range(0, RUN, span):
        group = lax.div(run.number * RUN + start, units_per_group)
        offsets = [fields.offset_for(zero, code.bits) for zero in run.line(code.zeros, group)]
        weights: list[list[Register]] = [[] for _ in offsets]
        for unit in range(start, start + span):
            planes = zip(code.planes, WIDTHS[code.bits], strict=True)
            by_plane = [octets(unit, plane, width) for plane, width in planes]
            for own, offset, *octet_by_plane in zip(weights, offsets, *by_plane, strict=True):
                for parts in zip(*octet_by_plane, strict=True):
                    own.append(fields.integers(parts, code.bits, offset))
        steps = range(start * UNIT, (start + span) * UNIT, UNIT)
        yield Stretch(first, steps, weights, run.line(code.scales, group))


def _lossless(code: LosslessCode, run: _Run, thread: Thread) -> Iterator[Stretch]:
    """A member takes a whole unit, so that it uses every bit of the planes' words."""
    planes = zip(*(run.words(plane, 1, thread.member) for plane in code.planes), strict=True)
    fractions = zip(
        *(run.words(code.fractions, 8, 8 * thread.member, i) for i in range(8)), strict=True
    )
    columns = planes, fractions, run.line(code.escapes, run.number), run.line(code.bases, 0)
    weights = [
        _assemble(_levels(bits, escapes, thread), fraction_words, base)
        for bits, fraction_words, escapes, base in zip(*columns, strict=True)
    ]
    first = (run.number * RUN + thread.member) * UNIT
    yield Stretch(first, range(0, UNIT, OCTET), weights)


# A weight's *level* is its exponent − base + BELOW, or 0 if the code lacks it. The levels of the
# window's codes, with 0 for an escape, are a table of eight bytes.
_WINDOW_LEVELS = bytes([0, *range(BELOW + 1, BELOW + WINDOW + 1)])
_WINDOW_TABLE: tuple[int, int] = struct.unpack("<II", _WINDOW_LEVELS)


def _levels(
    planes: tuple[Register, ...], escapes: Register, thread: Thread
) -> list[list[Register]]:
    """A unit's levels. The word [i][h] has those of the weights 16h + i + (0, 4, 8, 12).

    `permute` looks four hex digits up in a table at once. A digit of 8 or more finds a level's
    top bit, which is 0.
    """
    escaped = ~(planes[0] | planes[1] | planes[2])
    escapes_at = [escaped >> i & _NIBBLES for i in range(4)]
    ranks = _ranks_of_nibbles(escaped, sum(escapes_at[1:], escapes_at[0]), thread)
    escape_table = _escape_levels(escapes)
    levels = []
    for i, is_escape in enumerate(escapes_at):
        low, middle, high = (_shifted(plane, bit - i) for bit, plane in enumerate(planes))
        codes = select_bits(_NIBBLES, low, select_bits(2 * _NIBBLES, middle, high)) & 7 * _NIBBLES
        slots = ranks | (is_escape * SLOTS ^ word(SLOTS * _NIBBLES))
        levels.append(
            [
                permute(*_WINDOW_TABLE, codes >> half) | permute(*escape_table, slots >> half)
                for half in (0, 16)
            ]
        )
        ranks += is_escape
    return levels


def _shifted(x: Register, left: int) -> Register:
    return x << left if left >= 0 else x >> -left


def _ranks_of_nibbles(escaped: Register, counts: Register, thread: Thread) -> Register:
    """For every four weights, a hex digit: the run's escapes before them, or 8 to 12 if over 7.

    `counts` has a digit with the escapes among them.
    """
    own = count_ones(escaped)
    earlier = register(0)
    for distance in range(1, RUN):
        theirs = word_of_lane(own, thread.lane - distance)
        earlier += jnp.where(thread.member >= distance, theirs, 0)
    even, odd = counts & 15 * _BYTES, counts >> 4 & 15 * _BYTES
    before = (((even + odd) << 8) + earlier) * _BYTES  # for every eight weights, and under 128
    too_many = permute(before + (128 - SLOTS) * _BYTES, 0, 0xBA98)
    before = select_bits(too_many, SLOTS * _BYTES, before)
    return before + ((before + even) << 4)


def _escape_levels(escapes: Register) -> tuple[Register, Register]:
    """The levels of a run's eight escapes, a byte each."""
    levels = []
    for slots in escapes & 15 * _BYTES, escapes >> 4 & 15 * _BYTES:
        is_above = (slots + (15 - BELOW) * _BYTES) >> 4 & _BYTES
        levels.append(slots + WINDOW * is_above)
    even, odd = levels
    return permute(even, odd, 0x5140), permute(even, odd, 0x7362)


def _assemble(
    levels: list[list[Register]], fractions: tuple[Register, ...], base: Register
) -> list[Register]:
    """A unit's four octets of bfloat16."""
    lowest = ((base - BELOW & 255) << 7) * fields.BOTH
    pairs = []
    for octet in range(UNIT // OCTET):
        half, byte = octet // 2, octet % 2 * 2
        for j in range(4):
            four = levels[j][half]
            exponents = permute(four, 0, 0x4140 + 0x0101 * byte) * 128 + lowest
            # A byte with the sign and the fraction goes to both ends of its bfloat16.
            ends = permute(fractions[2 * octet], fractions[2 * octet + 1], 0x4400 + 0x1111 * j)
            is_held = permute(four + 127 * _BYTES, 0, 0x9988 + 0x1111 * byte)
            pairs.append(select_bits(0x807F * fields.BOTH, ends, exponents) & is_held)
    return pairs
