"""The records of a JSON Lines, JSON, CSV or Parquet file."""

import itertools
import re
from collections.abc import Iterator

from calm_jax._util.paths import Path, is_file
from calm_jax.errors import InputError
from calm_jax.text.columns import Columns, Row
from calm_jax.text.csv_records import CsvTable
from calm_jax.text.files import check_encoding, format_suffix, naming_faults, open_text
from calm_jax.text.json_records import Broken, json_records
from calm_jax.text.lists import as_list
from calm_jax.text.parquet_records import parquet_records

JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
CSV_SUFFIXES = ".csv", ".tsv"

# Three digits after the comma could also be thousands, unless a lone zero is before it.
_DECIMAL_COMMA = re.compile(r"[-−+]?(0,\d+|\d+,(\d\d?|\d{4,}))([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2}(,\d{3}|(\.\d{3})+(,\d+)?)")
_PROSE = ("text", "question", "question_id", "solution")  # says nothing of a file's decimal mark
_LISTS = "texts", "choices", "correct", "tokens"

GRADED_MARK = "graded_by"  # a column of the banks that `calm score` writes
_GUARDED = re.compile(r"'[-=+@\s]")  # as they keep a spreadsheet from seeing a formula


def read_records(path: Path, columns: Columns, encoding: str) -> Iterator[tuple[int, Row | Broken]]:
    """Each record with its line, or a `Broken` in its place. `columns` tells a CSV's header."""
    if not is_file(path):
        raise InputError(f"{path} is not a file.")
    check_encoding(encoding)
    suffix = format_suffix(path)
    with naming_faults(path, encoding):
        if suffix == ".parquet":
            yield from parquet_records(path)
        elif suffix in JSON_SUFFIXES:
            with open_text(path, encoding) as file:
                for line, record in json_records(file):
                    if type(record) is not dict and not isinstance(record, Broken):
                        record = Broken(f"found {type(record).__name__} instead of an object")
                    yield line, record
        elif suffix in (*CSV_SUFFIXES, ".txt"):
            with open_text(path, encoding) as file:
                yield from _csv(CsvTable(file, columns.count_words, suffix == ".tsv"), columns)
        else:
            raise InputError(f"{path}: save it as .jsonl, .json, .csv, .tsv or .parquet.")


def _csv(table: CsvTable, columns: Columns) -> Iterator[tuple[int, Row | Broken]]:
    if not table.header:
        return
    start, delimiter, names = table.header
    roles = columns.renamed(tuple(names))
    for name in names:
        if names.count(name) > 1 and columns.count([name]):
            yield start, Broken(f"two columns are named {name!r}", fatal=True)
    pairs = zip(names, roles, strict=True)
    marks = _DecimalMarks({n for n, role in pairs if columns.count([n]) and role not in _PROSE})
    lists, is_ours = _ListCells(names, columns), GRADED_MARK in names
    for line, cells in table.rows(skip_spaces=True):
        if isinstance(cells, Broken):
            yield line, cells
        # Files that were joined have their header again.
        elif any(map(str.isdecimal, cells)) or columns.renamed(tuple(cells)) != roles:
            if is_ours:
                cells = [cell[1:] if _GUARDED.match(cell) else cell for cell in cells]
            row: Row = dict(itertools.zip_longest(names, cells[: len(names)]))
            pointed = row if delimiter == "," else marks.with_points(row, line)
            yield line, pointed if isinstance(pointed, Broken) else lists.restored(pointed)


class _ListCells:
    """A gold or a reply is a list only if it is one of texts, since [1, 2] may be an interval."""

    def __init__(self, names: list[str], columns: Columns) -> None:
        roles = {name: columns.role(name) for name in names}
        self._lists = [name for name in names if roles[name] in _LISTS]
        self._golds = [name for name in names if roles[name] == "gold"]
        self._replies = [n for n in names if roles[n] == "text" and GRADED_MARK not in names]

    def restored(self, row: Row) -> Row | Broken:
        try:
            row |= {name: as_list(row[name]) for name in self._lists}
            row |= {name: _as_texts(row[name]) for name in self._golds + self._replies}
        except InputError as error:
            return Broken(str(error).partition(". ")[0] + "; save lists as JSON")
        # A column has lists in every row or in none, and one reply may happen to be a list.
        self._replies = [name for name in self._replies if not isinstance(row[name], str)]
        sizes = [len(row[n]) for n in self._golds + self._replies if isinstance(row[n], list)]
        if self._replies and len(sizes) > 1 and min(sizes) > 1:
            return Broken(
                f"{self._replies[0]!r} and the gold may each be several answers, or one that is a "
                "list; name a column of several replies 'responses', or use JSON Lines"
            )
        return row


def _as_texts(cell: str | None) -> list[str] | str | None:
    entries = as_list(cell)
    are_texts = isinstance(entries, list) and entries and all(type(x) is str for x in entries)
    return entries if are_texts else cell


class _DecimalMarks:
    """Where commas do not part the cells they may be decimal marks, and then 1.200 is unclear."""

    def __init__(self, telling: set[str]) -> None:
        self._telling = telling
        self._comma = self._unclear = ""  # the first of each, with its line

    def with_points(self, row: Row, line: int) -> Row | Broken:
        for column, cell in row.items():
            if cell and "," in cell and _DECIMAL_COMMA.fullmatch(cell):
                row[column] = cell.replace(",", ".")
                if not self._comma and column in self._telling:
                    self._comma = f"{cell[:40]} on line {line}"
            elif not self._unclear and column in self._telling and _THOUSANDS.fullmatch(cell or ""):
                self._unclear = f"{cell[:40]} on line {line}"
        if self._comma and self._unclear:
            return Broken(
                f"{self._comma} has a decimal comma, so {self._unclear} may or may not be in "
                "thousands; write numbers as 1200 and 1.2"
            )
        return row
