"""Streams the rows of a CSV file, whatever parts its cells and whatever stands above its header."""

import csv
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TextIO

from calm_jax.text.files import without_nul
from calm_jax.text.json_records import MAX_RECORD, TOO_LONG, Broken

_HEADER_SEARCH = 20  # lines
_LONGEST_HEADER = 2**16  # characters


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


class _TooLong(Exception):
    pass


class CsvTable:
    """`known(names)` counts the columns that a line names. The header names the most."""

    def __init__(self, file: TextIO, known: Callable[[Sequence[str]], int], is_tsv: bool) -> None:
        csv.field_size_limit(MAX_RECORD)
        lines = iter(functools.partial(file.readline, MAX_RECORD), "")
        top = list(map(without_nul, itertools.islice(lines, _HEADER_SEARCH)))
        self.header = _find_header(top, known, "\t,;|" if is_tsv else ",;\t|")
        self._body = itertools.chain(top[self.header.line :] if self.header else (), lines)

    def rows(self, skip_spaces: bool = False) -> Iterator[tuple[int, list[str] | Broken]]:
        """Each row's cells with its line, or a `Broken` in its place. Empty rows are left out."""
        if not self.header:
            return
        start, delimiter, names = self.header
        lines = map(_checked, self._body)
        rows = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=skip_spaces)
        number, width = start + 1, len(names)
        try:
            for cells in rows:
                if len(cells) > width and any(map(str.strip, cells[width:])):
                    yield number, self.misfit(cells)
                elif any(map(str.strip, cells)):
                    yield number, cells
                number = start + rows.line_num + 1
        except csv.Error as error:
            yield number, Broken(f"the quotes do not pair up ({error})", fatal=True)
        except _TooLong:
            yield number, TOO_LONG

    def misfit(self, cells: list[str]) -> Broken:
        assert self.header
        sizes = f"the row has {len(cells)} cells and the header {len(self.header.names)}"
        return Broken(f"{sizes}; text with {self.header.delimiter!r} in it needs quotes")


def _checked(line: str) -> str:
    if len(line) >= MAX_RECORD:
        raise _TooLong
    return without_nul(line) if "\0" in line else line


def _find_header(
    top: list[str], known: Callable[[Sequence[str]], int], delimiters: str
) -> Header | None:
    starts = [line[:_LONGEST_HEADER] for line in top]
    readings = [
        Header(number, delimiter, next(csv.reader([start], delimiter=delimiter)))
        for number, start in enumerate(starts, 1)
        if start.strip()
        for delimiter in delimiters
    ]

    def follows_a_title(line: int, delimiter: str, names: list[str]) -> bool:
        """Under a line as wide as itself, it would be a row that happens to say "text"."""
        above = [sum(map(bool, cells)) for n, d, cells in readings if n < line and d == delimiter]
        return max(above, default=0) < len(names) or not top[line - 2].strip(delimiter + " \n")

    def rank(reading: Header) -> tuple[int, int, int]:
        count = known(reading.names)
        is_likely = count > 1 or follows_a_title(*reading)
        return count if is_likely else 0, -reading.line, len(reading.names)

    return max(readings, key=rank, default=None)
