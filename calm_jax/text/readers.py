"""Documents from text, JSON, JSON Lines, CSV and Parquet files, compressed or not."""

import codecs
import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TextIO

from calm_jax._util.progress import warn
from calm_jax._util.types import Json
from calm_jax.errors import InputError
from calm_jax.settings.reading import Reading
from calm_jax.text import tfds
from calm_jax.text.cells import listed
from calm_jax.text.csv_records import CsvTable
from calm_jax.text.files import check_encoding, format_suffix, naming_faults, open_text, without_nul
from calm_jax.text.json_records import Broken, json_records
from calm_jax.text.parquet_records import parquet_records
from calm_jax.text.records import CSV_SUFFIXES, JSON_SUFFIXES
from calm_jax.text.sources import Source

PIECE = 2**18  # characters; a longer document is read and tokenized in pieces
TEXT_FIELDS = ("text", "content", "body", "document")
PROMPT_FIELD, COMPLETION_FIELD = "prompt", "completion"

# Subword tokenizers join nothing across these places, so cutting there changes no token.
_SAFE_CUTS = re.compile(r".*\S\n(?=\S)", re.DOTALL), re.compile(r".*\S(?= \S)", re.DOTALL)
_JSON_LINE = re.compile(r'\s*\{"\w+": ?.*\}\n\{"')
_SURROGATE = re.compile("[\ud800-\udfff]")

_Records = Iterator[tuple[int, Json]]


class Piece(NamedTuple):
    text: str
    starts_document: bool
    ends_document: bool
    prompt: str | None = None  # in the first piece of a completion


class _Document(NamedTuple):
    chunks: Iterable[str]
    prompt: str | None = None


class Reader(Reading):
    """Reads files as documents: a text file is one, and so is each record of the other formats.

    A record with a prompt and a completion is a pair, whose text is the completion.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text_field and self._names_pair:
            raise InputError("`text_field` is for plain text. A pair's is `completion_field`.")
        check_encoding(self.encoding)
        object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)

    @functools.cached_property
    def skipped(self) -> collections.Counter[str]:
        return collections.Counter()

    def report_skipped(self) -> None:
        for why, count in self.skipped.items():
            warn(f"Skipped {count:,} {why} records.")

    def pieces(self, sources: Iterable[Source]) -> Iterator[Piece]:
        """The documents of `sources`, in pieces of at most `PIECE` characters."""
        for source in sources:
            yield from self._pieces(source)

    def _pieces(self, path: Source) -> Iterator[Piece]:
        with naming_faults(path, self.encoding):
            for chunks, prompt in self._documents(path):
                pieces = _cut(chunks)
                first = next(pieces)
                if first.ends_document and not first.text.strip():
                    self.skipped["empty"] += 1
                else:
                    yield first._replace(prompt=prompt)
                    yield from pieces

    def _documents(self, path: Source) -> Iterator[_Document]:
        if isinstance(path, tfds.Records):
            yield from self._texts(path, "record", path.read())
            return
        suffix = format_suffix(path)
        if suffix == ".parquet":
            rows = parquet_records(path, lambda names: self._require_fields(str(path), names))
            yield from self._texts(path, "row", rows)
            return
        with open_text(path, self.encoding) as file:
            if suffix in JSON_SUFFIXES:
                yield from self._texts(path, "line", json_records(file))
            elif suffix in CSV_SUFFIXES:
                yield from self._texts(path, "line", self._csv(path, file, suffix))
            else:
                first = file.read(PIECE)
                if suffix != ".txt" and _JSON_LINE.match(first):
                    raise InputError(
                        f"{path} looks like JSON Lines. End its name in .jsonl, or in .txt to "
                        "read it as plain text."
                    )
                chunks = itertools.chain([first], iter(lambda: file.read(PIECE), ""))
                yield _Document(map(without_nul, chunks))

    def _texts(self, path: Source, unit: str, records: _Records) -> Iterator[_Document]:
        fields: list[str] = []
        for number, record in records:
            where, cells = f"{path}, {unit} {number}", [record]
            if isinstance(record, dict):
                fields = fields or self._find_fields(list(record))
                if not fields and not (self.skip_broken and self.text_field):
                    self._require_fields(where, list(record))
                cells = [
                    record.get(field, Broken(f"the record has no field {field!r}"))
                    for field in fields or [str(self.text_field)]
                ]
            texts = [self._text(cell) for cell in cells]
            broken = next((one for one in texts if isinstance(one, Broken)), None)
            if broken is None:
                *prompt, text = map(str, texts)
                yield _Document([text], *prompt)
            elif broken.fatal:
                raise InputError(f"{where}: {broken.reason}. Mend the file.")
            elif not self.skip_broken:
                raise InputError(f"{where}: {broken.reason}. Mend it, or pass `skip_broken`.")
            else:
                self.skipped["broken"] += 1

    def _text(self, cell: object) -> str | Broken:
        if isinstance(cell, bytes):  # as tensorflow-datasets and some Parquet files hold text
            cell = cell.decode(self.encoding)
        if isinstance(cell, str) and _SURROGATE.search(cell):
            return Broken("the text has half of a UTF-16 surrogate pair")
        if cell is None or isinstance(cell, str | Broken):
            return "" if cell is None else cell
        return Broken(f"found {type(cell).__name__} instead of text (see `text_field`)")

    @property
    def _pair(self) -> list[str]:
        return [self.prompt_field or PROMPT_FIELD, self.completion_field or COMPLETION_FIELD]

    @property
    def _names_pair(self) -> bool:
        return bool(self.prompt_field or self.completion_field)

    def _find_fields(self, names: list[str]) -> list[str]:
        """The text's field, or a prompt's and a completion's, or none."""
        plain = {name.strip().lower(): name for name in reversed(names)}

        def find(wanted: str) -> str | None:
            return wanted if wanted in names else plain.get(wanted.strip().lower())

        choices = [*([name] for name in TEXT_FIELDS), self._pair]
        if self.text_field or self._names_pair:
            choices = [[self.text_field] if self.text_field else self._pair]
        for choice in choices:
            found = [name for name in map(find, choice) if name]
            if len(found) == len(choice):
                return found
        return []

    def _require_fields(self, where: str, names: list[str]) -> list[str]:
        fields = self._find_fields(names)
        if fields:
            return fields
        found = listed(names)
        if self._names_pair:
            raise InputError(
                f"{where}: a pair needs the fields {' and '.join(map(repr, self._pair))}; the "
                f"fields are {found}. Name them with `prompt_field` and `completion_field`."
            )
        raise InputError(
            f"{where}: there is no field {self.text_field or 'text'!r}; the fields are {found}. "
            "Name the one that holds the text with `text_field`, or a pair's with `prompt_field` "
            "and `completion_field`."
        )

    def _csv(self, path: Source, file: TextIO, suffix: str) -> _Records:
        def known(names: Sequence[str]) -> int:
            is_named = bool(self.text_field or self._names_pair)  # and so is no chance word
            if not self._find_fields(list(names)):
                return 0
            return 2 if is_named else 1

        table = CsvTable(file, known, suffix == ".tsv")
        if not table.header:
            return
        start, _, names = table.header
        fields = self._require_fields(f"{path}, line {start}", names)
        columns = {field: names.index(field) for field in fields}
        for line, cells in table.rows():
            if isinstance(cells, Broken):
                yield line, cells
            elif len(cells) <= max(columns.values()):
                yield line, table.misfit(cells)
            else:
                yield line, {field: cells[column] for field, column in columns.items()}


def _cut(chunks: Iterable[str]) -> Iterator[Piece]:
    """Cuts one document in places that do not depend on how it was read."""
    text, first = "", True
    for chunk in chunks:
        text, at = text + chunk, 0
        while len(text) - at > PIECE:
            cuts = (pattern.match(text, at, at + PIECE) for pattern in _SAFE_CUTS)
            end = next((cut.end() for cut in cuts if cut), at + PIECE)
            yield Piece(text[at:end], first, False)
            at, first = end, False
        text = text[at:]
    yield Piece(text, first, True)
