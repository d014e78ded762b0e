"""Streams the records of JSON Lines, a JSON array, or indented JSON objects."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from calm_jax._util.types import Json

MAX_RECORD = 2**26  # characters
_CHUNK = 2**20
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder()


class Broken(NamedTuple):
    """Stands in for a record that cannot be read. After a `fatal` one no other can be found."""

    reason: str
    fatal: bool = False


TOO_LONG = Broken(f"a record is longer than the limit of {MAX_RECORD:,} characters", fatal=True)


def json_records(file: TextIO) -> Iterator[tuple[int, Json]]:
    """Each record, or a `Broken`, with the line on which it starts."""
    number = 1
    first = file.readline(_CHUNK)
    while first.isspace():
        first = file.readline(_CHUNK)
        number += 1
    if first.lstrip().startswith("[") or first.strip() == "{":
        yield from _Scanner(file, first, number).records()
        return
    line = first if first.endswith("\n") else first + file.readline(MAX_RECORD)
    while line:
        if len(line) > MAX_RECORD:
            yield number, TOO_LONG
        elif not line.isspace():
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, Broken(_reason(error))
        line, number = file.readline(MAX_RECORD + 1), number + 1


def _reason(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return f"this is not valid JSON ({getattr(error, 'msg', error)})"


class _Scanner:
    """Reads values that may span lines, holding little more than one of them."""

    def __init__(self, file: TextIO, buffer: str, line: int) -> None:
        self.file, self.buffer, self.at, self.line = file, buffer, 0, line

    def records(self) -> Iterator[tuple[int, Json]]:
        in_array = False
        while True:
            mark = self._peek()
            if not mark and not in_array:
                return
            if mark in (("]", ",") if in_array else ("[",)):
                in_array = mark != "]"
                self._advance(self.at + 1)
            elif mark:
                yield self._value()
            else:
                yield self.line, Broken("the file ends inside a JSON array", fatal=True)

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self.buffer, self.at)
            self._advance(found.start() if found else len(self.buffer))
            if self.at < len(self.buffer) or not self._refill():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> tuple[int, Json]:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self.at)
                line = self.line + self.buffer.count("\n", self.at, at)
                # No JSON token spans lines, so more input cannot mend an error before a newline.
                hopeless = isinstance(error, RecursionError) or "\n" in self.buffer[at:]
                if not hopeless and len(self.buffer) - self.at > MAX_RECORD:
                    return line, TOO_LONG
                if hopeless or not self._refill():
                    return line, Broken(_reason(error), fatal=True)
            else:
                line = self.line
                self._advance(end)
                return line, value

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _refill(self) -> bool:
        # Doubling keeps the parsing of one long record linear.
        more = self.file.read(max(_CHUNK, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)
