"""Files that are written whole or not at all, and that say which format they are in."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from calm_jax.errors import InputError

_LOCK_NAME = ".lock"


def write_atomically(path: Path, content: str | bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


class Manifest(NamedTuple):
    """The JSON file that marks a folder as ours and carries its format version."""

    name: str
    version: int

    def is_in(self, folder: Path) -> bool:
        return (folder / self.name).is_file()

    def write(self, folder: Path, content: dict[str, Any]) -> None:
        text = json.dumps({"format_version": self.version, **content}, indent=2)
        write_atomically(folder / self.name, text + "\n")

    def read(self, folder: Path) -> dict[str, Any]:
        content = read_json(folder / self.name)
        if (version := content.get("format_version")) != self.version:
            raise InputError(
                f"{folder / self.name} has format version {version}, and this calm-jax reads "
                f"version {self.version}. Upgrade calm-jax."
            )
        return content


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates `folder` and keeps other commands out of it. The lock ends with the process."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK_NAME, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another command is writing to {folder}. Wait for it, or choose another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def require_empty(folder: Path, holding: str) -> None:
    """Refuses a folder that has someone else's files in it."""
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(f"{folder} is not empty and holds no {holding}. Choose another --out.")
