"""How a GPU's thread reads its share of a page, as the pairs that the tensor cores take."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from calm_jax.kernels.paged_attention.pages import (
    PAGE,
    STEP_BIAS,
    STEP_BITS,
    Pages,
    group_size,
    planes,
)
from calm_jax.kernels.warps import fields
from calm_jax.kernels.warps.instructions import multiply_add, pair
from calm_jax.kernels.warps.memory import LINE, load, load_pairs, prefetch
from calm_jax.kernels.warps.threads import Operand, Register, Thread


class Share(NamedTuple):
    """The channels that a thread takes: a run of `length` from `first` + each of the `steps`."""

    first: Register
    length: int
    steps: range

    @classmethod
    def of(cls, pages: Pages, sharer: Register, sharers: int) -> "Share":
        """A run is what one load brings or, where channels share a header, lies in one group."""
        size = pages.head_size
        if pages.headers is None:
            longest = 8
        elif pages.codec.by_channel:
            longest = 4
        else:
            longest = group_size(size)
        length = math.gcd(size // sharers, longest)
        return cls(sharer * length, length, range(0, size, sharers * length))

    def runs_of(self, sums: list[Register]) -> list[list[Register]]:
        """Each run's channels, from a weighted sum of each of a `Reader`'s `values`."""
        size = len(sums) // len(self.steps)
        runs = [sums[first : first + size] for first in range(0, len(sums), size)]
        return [[sum(run[self.length :], x) for x in run[: self.length]] for run in runs]


def count_values(pages: Pages, share: Share) -> int:
    """How many `Reader.values` there are."""
    return len(share.steps) * (share.length + (0 if pages.headers is None else 2))


class Reader(NamedTuple):
    """Reads one head of one page."""

    pages: Pages
    page: Register
    head: Array
    share: Share
    thread: Thread

    def keys(self) -> list[list[Register]]:
        """For each of the quad's four positions, the member's channels in pairs."""
        read = self._exact_keys if self.pages.headers is None else self._quantized_keys
        runs = [read(step) for step in self.share.steps]
        return [[x for run in runs for x in run[position]] for position in range(4)]

    def values(self) -> list[list[Register]]:
        """For each of the quad's channels, the octet of the member's positions.

        In quantized pages, each run of channels is followed by two octets that add up to their
        minima. A minimum that was cut to bfloat16 would shift all the values the same way.
        """
        read = self._exact_values if self.pages.headers is None else self._quantized_values
        return [octet for step in self.share.steps for octet in read(step)]

    def prefetch(self) -> None:
        """Each lane asks for a line. Exact pages are large enough to keep the memory busy."""
        if self.pages.headers is None:
            return
        for array in self.pages.rows, self.pages.headers:
            columns = array.shape[2] // self.pages.kv_heads
            lines = -(-columns // LINE)
            row = jnp.minimum(lax.div(self.thread.lane, lines), array.shape[1] - 1)
            column = self.head * columns + lax.rem(self.thread.lane, lines) * LINE
            prefetch(array, (self.page, row, column))

    def _exact_keys(self, step: int) -> list[list[Register]]:
        return self._positions(4 * self.thread.quad, 4, step)

    def _exact_values(self, step: int) -> list[list[Register]]:
        rows = self._positions(8 * self.thread.member, 8, step)
        return [
            [join(rows[j][column], rows[j + 4][column]) for j in range(4)]
            for column in range(self.share.length // 2)
            for join in (fields.firsts, fields.seconds)
        ]

    def _quantized_keys(self, step: int) -> list[list[Register]]:
        bits, first = self._bits, 4 * self.thread.quad
        by_plane = []
        for row, width, _ in planes(bits):
            words = self._words(first * width >> 5, 0, row, step)
            start = first * width & 31
            channels = zip(words[::2], words[1::2], strict=True)
            by_plane.append([fields.side_by_side(a, b, start, width) for a, b in channels])

        couples = range(self.share.length // 2)
        if self.pages.codec.by_channel:
            at = self.page, 0, self._column
            assert self.pages.headers is not None
            headers = load(self.pages.headers, at, self.share.length, [step])
            scales = [[_scale(headers[2 * i], headers[2 * i + 1]) for i in couples]] * 4
        else:
            headers = self._headers_by_position(first, 4, step)
            scales = [[_scale(header, header)] * len(couples) for header in headers]
        return [
            [self._number([plane[i][j] for plane in by_plane], scales[j][i]) for i in couples]
            for j in range(4)
        ]

    def _quantized_values(self, step: int) -> list[list[Register]]:
        member = self.thread.member
        by_plane = [
            fields.octets(functools.partial(self._words, plane_row=row, step=step), member, width)
            for row, width, _ in planes(self._bits)
        ]
        headers = self._headers_by_position(8 * member, 8, step)
        steps, minima = zip(*(_scale(headers[j], headers[j + 4]) for j in range(4)), strict=True)
        channels = [
            [self._number([plane[i][j] for plane in by_plane], (steps[j], 0)) for j in range(4)]
            for i in range(self.share.length)
        ]
        rests = [_rest_of_minimum(header) for header in headers]
        return [*channels, list(minima), [pair(rests[j], rests[j + 4]) for j in range(4)]]

    @property
    def _bits(self) -> int:
        assert self.pages.codec.bits
        return self.pages.codec.bits

    @property
    def _column(self) -> Register:
        return self.head * self.pages.head_size + self.share.first

    def _positions(self, first: Register, count: int, step: int) -> list[list[Register]]:
        at = self.page, first, self._column
        return [load_pairs(self.pages.rows, at, self.share.length, [j, step]) for j in range(count)]

    def _words(self, own_row: Register, plus: int, plane_row: int, step: int) -> list[Register]:
        at = self.page, own_row, self._column
        return load(self.pages.rows, at, self.share.length, [plane_row + plus, step])

    def _headers_by_position(self, first: Register, count: int, step: int) -> list[Register]:
        group = lax.div(self._column + step, group_size(self.pages.head_size))
        assert self.pages.headers is not None
        return load(self.pages.headers, (self.page, 0, group * PAGE + first), count)

    def _number(self, by_plane: list[Register], scale: tuple[Operand, Operand]) -> Register:
        offset = fields.offset_for(0, self._bits)
        return multiply_add(fields.integers(by_plane, self._bits, offset), *scale)


def _scale(first: Register, second: Register) -> tuple[Register, Register]:
    """The pair of two headers' steps, and that of their minima."""
    steps = fields.firsts(first, second) & (2**STEP_BITS - 1) * fields.BOTH
    return steps + STEP_BIAS * fields.BOTH, fields.seconds(first, second)


def _rest_of_minimum(header: Register) -> Register:
    """What `_scale` cuts off."""
    whole, cut = (lax.bitcast_convert_type(x, jnp.float32) for x in (header, header & -(2**16)))
    return whole - cut
