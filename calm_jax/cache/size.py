"""How large a paged cache is, and how large a one a request needs or a budget allows."""

import bisect
import collections
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from calm_jax.cache.allocator import pages_for
from calm_jax.cache.formats import LayerFormat
from calm_jax.cache.paged import Pool, empty_pool
from calm_jax.errors import InputError
from calm_jax.kernels.paged_attention.pages import PAGE

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_bytes(size: int | str, option: str = "--kv-budget") -> int:
    """Reads a size such as 2GiB, 500MB or 4096."""
    if not (match := _SIZE.fullmatch(str(size).strip())):
        raise InputError(f"Cannot read {option} {size}. Write a size such as 2GiB or 500MB.")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def show_bytes(size: float) -> str:
    power = min((int(size) | 1).bit_length() - 1, 40) // 10
    return f"{size / 1024**power:,.2f} {'KMGT'[power - 1]}iB" if power else f"{size:.0f} bytes"


class Room(NamedTuple):
    slots: int  # sequences that decode together
    pages: int  # in the pool
    width: int  # of a sequence's table


class Prompt(NamedTuple):
    length: int  # positions
    attempts: int


def room_for(prompts: Sequence[Prompt], new: int, slots: int) -> Room:
    """Enough that no attempt waits for pages while it grows by `new` positions."""
    attempts = sum(prompt.attempts for prompt in prompts)
    slots = min(slots, attempts)
    shared = sorted((length // PAGE for length, _ in prompts), reverse=True)[:slots]
    own = collections.Counter[int]()
    for length, count in prompts:
        own[pages_for(length + new) - length // PAGE] += count
    # The last page of a prompt is also kept for those of its attempts that have no slot yet.
    pages, left = sum(shared) + (attempts > max(slots, len(prompts))), slots
    for size in sorted(own, reverse=True):
        pages, left = pages + size * min(own[size], left), max(left - own[size], 0)
    return Room(slots, pages, pages_for(max(prompts).length + new))


@dataclasses.dataclass(frozen=True)
class CacheShape:
    """All that a model's cache depends on, apart from its `Room`."""

    layers: tuple[LayerFormat, ...]
    heads: tuple[int, int]  # how many KV heads there are, and their size
    dtype: Any

    def empty(self, room: Room) -> tuple[Pool, ...]:
        sizes = room.pages, room.slots, self.heads, self.dtype
        return tuple(empty_pool(format, *sizes) for format in self.layers)

    def nbytes(self, room: Room) -> int:
        """Codes, headers and exact windows, and the tables and lengths that all layers share."""
        return room.pages * self.page_bytes + room.slots * (self.window_bytes + 4 * room.width + 4)

    @functools.cached_property
    def page_bytes(self) -> int:
        return self._measure(pages=1, slots=0)

    @functools.cached_property
    def window_bytes(self) -> int:
        return self._measure(pages=0, slots=1)

    def _measure(self, pages: int, slots: int) -> int:
        total = 0
        for format, count in collections.Counter(self.layers).items():
            build = functools.partial(empty_pool, format, pages, slots, self.heads, self.dtype)
            total += count * sum(
                x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(build))
            )
        return total

    def within(self, budget: int, wanted: Room) -> Room:
        """All of `budget`, with so few slots that one sequence can end and the others start."""

        def least(slots: int) -> int:
            return self.nbytes(Room(slots, wanted.width + slots - 1, wanted.width))

        slots = bisect.bisect_right(range(1, wanted.slots + 1), budget, key=least)
        if not slots:
            raise InputError(
                f"The longest sequence needs a cache of {least(1):,} bytes "
                f"({show_bytes(least(1))}), and --kv-budget is {budget:,}. Raise it, or lower "
                "--max-new-tokens or --kv's bits."
            )
        spare = budget - self.nbytes(Room(slots, 0, wanted.width))
        return Room(slots, spare // self.page_bytes, wanted.width)
