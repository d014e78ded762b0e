"""Files that are written whole or not at all, and never over someone else's."""

import contextlib
import csv
import errno
import fcntl
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO

from calm_jax._util.paths import Path, file_sizes, is_file, is_folder, is_remote, read_range
from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError

_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP  # as on some clusters' file systems
_MARK_WITHIN = 1024  # bytes
_FORMULA = re.compile(r"(?![-+]?[\d.]+(e[-+]?\d+)?$)[-=+@\t\r]")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error in writing, such as a full disk, does not say by itself which file it was."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextlib.contextmanager
def durable(path: Path) -> Iterator[IO[bytes]]:
    """Opens `path` for writing bytes, which have reached the disk when the block ends."""
    with naming(path), path.open("wb") as file:
        yield file
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())


@contextlib.contextmanager
def held(path: Path, wait: bool = True) -> Iterator[IO[bytes]]:
    """A local file that one process has at a time, and that is gone afterwards.

    One that a killed process left is taken over. Unless it may `wait`, it raises BlockingIOError.
    `filelock` would not do: on a file system without locks it fails, or else a process that was
    killed on another node blocks everyone.
    """

    def is_still_there() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
        return False

    while True:
        with open(path, "ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
            if is_still_there():  # or else the last holder has removed it meanwhile
                try:
                    yield file
                finally:
                    if is_still_there():
                        os.unlink(path)
                return


def write_atomically(path: Path, content: str | bytes) -> None:
    content = content.encode() if isinstance(content, str) else content
    if is_remote(path):  # an object appears only once it is whole
        path.write_bytes(content)
        return
    partial = path.with_name(f".{path.name}.partial")
    with naming(path), held(partial) as file:
        file.truncate(0)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        partial.replace(path)


def write_csv(path: Path, lines: Iterable[Iterable[str]]) -> None:
    """A cell that a spreadsheet would take for a formula gets a leading apostrophe."""
    safe = ([f"'{cell}" if _FORMULA.match(cell) else cell for cell in line] for line in lines)
    text = io.StringIO()
    csv.writer(text).writerows(safe)
    write_atomically(path, text.getvalue())


def read_json(path: Path) -> JsonObject:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def make_folder(folder: Path) -> None:
    if is_file(folder):
        raise InputError(f"{folder} is a file, where a folder is needed.")
    if not is_remote(folder):  # a bucket has only objects
        folder.mkdir(parents=True, exist_ok=True)


def names_in(folder: Path) -> list[str]:
    if not is_folder(folder):
        return []
    # A bucket's console makes a folder as an empty object, which is listed inside itself.
    return [name for name in file_sizes(folder) if name]


def is_ours(path: Path, mark: str) -> bool:
    """Whether `path` is free, or a file with the `mark` that we write near its start."""
    if not path.exists():
        return True
    return is_file(path) and mark.encode() in read_range(path, 0, _MARK_WITHIN)


def require_ours(path: Path, mark: str, overwrite: bool) -> None:
    if is_folder(path):
        raise InputError(f"{path} is a folder, where a file is needed.")
    if not overwrite and not is_ours(path, mark):
        raise InputError(
            f"{path} exists, and is not what this command writes. Choose another name, or give "
            "`overwrite`."
        )


def require_empty(folder: Path, holding: str, ours: tuple[str, ...] = ()) -> None:
    """Refuses a folder with someone else's files in it. Names that start as `ours` do are fine."""
    if any(not name.startswith((".", *ours)) for name in names_in(folder)):
        raise InputError(f"{folder} is not empty and holds no {holding}. Choose another `out`.")
