"""Who holds which page. It runs on the host, between calls of the decoding loop."""

from collections.abc import Hashable
from typing import NamedTuple

from calm_jax.kernels.paged_attention.pages import PAGE


class Copy(NamedTuple):
    source: int
    target: int


class OutOfPages(Exception):
    """The pool cannot serve a request, and is as it was before."""


def pages_for(positions: int) -> int:
    return -(-positions // PAGE)


class PageAllocator:
    """Tables of pages with reference counts. A shared page is copied before it is written."""

    def __init__(self, pages: int) -> None:
        self.tables: dict[Hashable, list[int]] = {}
        self._references = [0] * pages
        self._free = list(reversed(range(pages)))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def reserve(self, owner: Hashable, start: int, stop: int) -> Copy | None:
        """Lets `owner`, which has `start` positions, write up to `stop`.

        The caller makes the returned copy before writing.
        """
        table, copy = self.tables.get(owner, []), None
        first = start // PAGE
        shared = start < stop and first < len(table) and self._references[table[first]] > 1
        if shared + max(pages_for(stop) - len(table), 0) > len(self._free):
            raise OutOfPages
        self.tables[owner] = table
        if shared:
            copy = Copy(table[first], self._take())
            self._references[copy.source] -= 1
            table[first] = copy.target
        table.extend(self._take() for _ in range(pages_for(stop) - len(table)))
        return copy

    def fork(self, parent: Hashable, child: Hashable, length: int) -> None:
        """`child` shares the pages that hold the `length` positions of `parent`."""
        self.tables[child] = self.tables[parent][: pages_for(length)]
        for page in self.tables[child]:
            self._references[page] += 1

    def free(self, owner: Hashable) -> None:
        for page in self.tables.pop(owner):
            self._references[page] -= 1
            if not self._references[page]:
                self._free.append(page)

    def _take(self) -> int:
        page = self._free.pop()
        self._references[page] = 1
        return page
