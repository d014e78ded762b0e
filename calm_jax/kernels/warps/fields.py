"""From fields of a few bits to pairs of bfloat16, without converting a number at a time.

An *octet* is eight consecutive fields. It is held as four registers, where register j has the
fields j and j + 4 at the bottom of its two halves. What lies above them there is arbitrary.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp

from calm_jax.kernels.warps.instructions import ONES, multiply_add, pair, permute, select_bits
from calm_jax.kernels.warps.threads import Register

BOTH = 0x00010001  # repeats a number in both halves

_128 = 0x4300 * BOTH  # whose lowest fraction bit is worth 1
_MINUS_ONES = 0xBF80 * BOTH


def firsts(a: Register, b: Register) -> Register:
    """The pair of two pairs' first numbers."""
    return permute(a, b, 0x5410)


def seconds(a: Register, b: Register) -> Register:
    return permute(a, b, 0x7632)


def pairs_as_octet(pairs: Sequence[Register]) -> list[Register]:
    """From the pairs (0, 1), (2, 3), (4, 5) and (6, 7)."""
    return [join(pairs[i], pairs[i + 2]) for i in range(2) for join in (firsts, seconds)]


def side_by_side(a: Register, b: Register, start: Register | int, width: int) -> list[Register]:
    """Four fields of each of two words, from the bit `start` on, paired in their order."""
    if width == 8:
        return [permute(a, b, 0x0400 + 0x0101 * j) for j in range(4)]
    joined = permute(a, b, 0x5410 + 0x1111 * (start >> 3))
    if width == 1:
        joined >>= start & 7
    return [joined >> width * j for j in range(4)]


def octets(
    load_row: Callable[[Register, int], list[Register]], member: Register, width: int
) -> list[list[Register]]:
    """Each member's octet of 32 fields, for every column that `load_row` gives.

    A column's fields fill `width` words, lowest bits first, which lie in consecutive rows.
    `load_row(row, plus)` gives the words in row `row + plus`.
    """
    if width == 8:
        columns = zip(load_row(2 * member, 0), load_row(2 * member, 1), strict=True)
        return [side_by_side(a, b, 0, width) for a, b in columns]
    words = load_row(member * width >> 2, 0)
    if width == 2:
        selector = 0x0100 + 0x0202 * (member & 1)
        words = [permute(x, 0, selector) for x in words]
    elif width == 1:
        words = [(x >> 8 * member & 0xFF) * 0x1001 for x in words]
    return [[x >> width * j for j in range(4)] for x in words]


def offset_for(zero: Register | int, bits: int) -> Register:
    """What `integers` takes in order to subtract `zero`."""
    offset = jnp.float32(128 if bits == 8 else -128) - zero
    return pair(offset, offset)


def integers(planes: Sequence[Register], bits: int, offset: Register) -> Register:
    """The exact pair of two fields, less the zero that `offset_for` was given.

    A field in the fraction of 128 adds its value to it. An eighth bit does not fit there. It goes
    into the exponent of another 128, which it doubles if it is clear.
    """
    # Three bits are stored as two and one.
    fields = select_bits(3 * BOTH, planes[0], planes[1] << 2) if bits == 3 else planes[0]
    number = select_bits((2 ** min(bits, 7) - 1) * BOTH, fields, _128)
    if bits == 8:
        top = select_bits(0x80 * BOTH, ~fields, _128)
        number = multiply_add(top, _MINUS_ONES, number)
    return multiply_add(number, ONES, offset)
