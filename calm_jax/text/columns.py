"""Finds a record's columns, however they are spelt, or where the user says that they are."""

import functools
import re
from collections.abc import Mapping, Sequence

from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError
from calm_jax.text.cells import listed

Row = JsonObject
Spellings = Mapping[str, Sequence[str]]  # each column, and its other names, best first


class Columns:
    """`mapping` gives the field that holds a column, as in {"text": "choices.0.text"}.

    An empty field leaves that column out.
    """

    def __init__(self, spellings: Spellings, mapping: Mapping[str, str] | None = None) -> None:
        self.spellings, self._mapping = spellings, dict(mapping or {})
        unknown = sorted(self._mapping.keys() - spellings.keys())
        if unknown:
            raise InputError(
                f"`columns` maps {listed(spellings, 50)}, and not {unknown[0][:40]!r}."
            )
        self._sources = {_plain(field) for field in self._mapping.values() if field}
        self._roles = {
            _plain(name): column for column in spellings for name in (column, *spellings[column])
        }
        self.renamed = functools.lru_cache(256)(self._renamed)

    def count(self, names: Sequence[str]) -> int:
        """How many of `names` are known."""
        return len((self._roles.keys() | self._sources) & set(map(_plain, names)))

    def count_words(self, names: Sequence[str]) -> int:
        """Likewise, but for lone letters, which a row of choices has as often as its header."""
        words = [name for name in names if len(_plain(name)) > 1 or self._is_mapped(name)]
        return self.count(words)

    def row(self, record: Row) -> Row:
        """`record`, with the known columns under their own names."""
        mapped = {}
        if self._mapping:
            mapped = {role: _field(record, name) for role, name in self._mapping.items() if name}
            record = {name: cell for name, cell in record.items() if not self._is_mapped(name)}
        names = tuple(record)
        renamed = self.renamed(names)
        if renamed != names:
            record = dict(zip(renamed, record.values(), strict=True))
        return record | mapped if mapped else record

    def role(self, name: str) -> str | None:
        """The column that the field `name` could be."""
        for column, field in self._mapping.items():
            if _plain(field) == _plain(name):
                return column
        known = self._roles.get(_plain(name))
        return None if known in self._mapping else known

    def held_by(self, record: Row, within: str = "") -> set[str]:
        """The columns that `record` has. `within` is its place in the file, with a last dot."""
        held = {self.role(prefix + name) for name in record for prefix in ("", within)}
        keys = set(map(_plain, record))
        for column, field in self._mapping.items():
            if field and _plain(field.removeprefix(within).partition(".")[0]) in keys:
                held.add(column)
        return {column for column in held if column}

    def rivals(self, row: Row) -> dict[str, str]:
        """Each name that another one has beaten to a column, with that column."""
        others = (name for name in row if name not in self.spellings)
        return {name: self._roles[_plain(name)] for name in others if _plain(name) in self._roles}

    def _is_mapped(self, name: str) -> bool:
        return _plain(name) in self._sources or self._roles.get(_plain(name)) in self._mapping

    def _renamed(self, names: tuple[str, ...]) -> tuple[str, ...]:
        plain, renamed = [_plain(name) for name in names], list(names)
        for column, others in self.spellings.items():
            found = [name for name in map(_plain, (column, *others)) if name in plain]
            if column in renamed:
                plain[renamed.index(column)] = ""  # each name fills one role
            elif found:
                place = plain.index(found[0])
                renamed[place] = column
                plain[place] = ""
        return names if tuple(renamed) == names else tuple(renamed)


@functools.lru_cache(1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _field(record: Json, name: str) -> Json:
    """Dots lead into objects and lists. A name that follows a list is taken from each entry."""
    first, _, rest = name.partition(".")
    if isinstance(record, list):
        if not re.fullmatch(r"-?\d{1,9}", first):
            return [_field(entry, name) for entry in record]
        found = record[int(first)] if -len(record) <= int(first) < len(record) else None
    elif isinstance(record, dict):
        keys = {_plain(key): key for key in record}
        if name in record or _plain(name) in keys:
            return record[name if name in record else keys[_plain(name)]]
        if _plain(first) not in keys:
            raise InputError(f"There is no field {first!r}; the fields are {listed(record)}.")
        found = record[keys[_plain(first)]]
    else:
        return None
    return _field(found, rest) if rest else found
