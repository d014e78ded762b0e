"""The JSON files that mark a folder as ours, give its format's version, and show damage."""

import json
import zlib
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

from calm_jax._store.digests import digest_of
from calm_jax._store.storage import read_json, write_atomically
from calm_jax._util.config import flatten
from calm_jax._util.paths import Path, is_file
from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError

_SUMS = "sums"  # of each value. The first release wrote none.
_IF_MEANT = "Restore it. If you edited it on purpose, delete the entry"


class Manifest(NamedTuple):
    name: str
    version: int

    def is_in(self, folder: Path) -> bool:
        return is_file(folder / self.name)

    def write(self, folder: Path, content: JsonObject) -> None:
        text = json.dumps({"format_version": self.version, **content}, indent=2)
        last_line = f'  "{_SUMS}": {json.dumps(_value_sums(json.loads(text)))}'
        write_atomically(folder / self.name, f"{text[:-2]},\n{last_line}\n}}\n")

    def read(self, folder: Path) -> JsonObject:
        """Looking up a key that it lacks raises an `InputError`."""
        path = folder / self.name
        content = read_json(path)
        version = content.get("format_version")
        if type(version) is not int:
            raise InputError(f'{path} needs the entry "format_version": {self.version}.')
        if version != self.version:
            raise InputError(
                f"{path} has format version {version}, and this calm-jax reads version "
                f"{self.version}. Upgrade calm-jax."
            )
        expected = content.pop(_SUMS, None)
        if isinstance(expected, dict):
            _require_sums(content, expected, path)
        return _naming_gaps(content, path)

    def require_unchanged(self, folder: Path, content: JsonObject) -> None:
        """Checks the files whose `file_sums` the manifest's `content` has under "files"."""
        for name, expected in content.get("files", {}).items():
            path = folder / name
            if not is_file(path) or file_sums({name: path.read_bytes()})[name] != expected:
                raise InputError(
                    f"{path} is missing, damaged or edited. {_IF_MEANT} 'files', and {_SUMS!r}, "
                    f"in {self.name}."
                )


def file_sums(files: Mapping[str, bytes]) -> dict[str, str]:
    return {name: digest_of(content, 16) for name, content in files.items()}


def _require_sums(content: JsonObject, expected: JsonObject, path: Path) -> None:
    found = _value_sums(content)
    for key in expected:
        if found.get(key) != expected[key]:
            fault = f"has another value for {key!r}" if key in found else f"lacks {key!r}"
            raise InputError(f"{path} is damaged or edited: it {fault}. {_IF_MEANT} {_SUMS!r}.")


def _value_sums(content: JsonObject) -> dict[str, int]:
    return {key: zlib.crc32(json.dumps(x).encode()) for key, x in flatten(content).items()}


def _naming_gaps(content: JsonObject, path: Path) -> JsonObject:
    class Entries(JsonObject):
        def __missing__(self, key: str) -> NoReturn:
            raise InputError(f"{path} lacks the key {key!r}. Restore the file.")

    return json.loads(json.dumps(content), object_hook=Entries)
