"""Paths that may be local or in a bucket. What `etils.epath` lacks comes from fsspec."""

import glob
import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import fsspec
from etils import epath

from calm_jax._util.types import PathLike as PathLike
from calm_jax.errors import InputError

Path: TypeAlias = epath.Path

# Hosts and workers watch each other's files, so a bucket's listing must be fresh. `epath`, and
# Orbax through it, make their own clients, which only fsspec's defaults reach.
fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)


def as_path(name: PathLike) -> Path:
    name = os.fspath(name)
    if "://" in name and not name.startswith("gs://"):
        raise InputError(f"Cannot open {name}: a path is local, or starts with gs://.")
    return Path(name) if is_remote(name) else Path(os.path.expanduser(name))


def several(value: Any) -> list[Any]:
    """For a parameter that takes one value or a sequence of them."""
    if value is None:
        return []
    is_one = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith("gs://")


def absolute(path: PathLike) -> Path:
    return Path(path if is_remote(path) else os.path.realpath(path))


def _filesystem(path: PathLike) -> fsspec.AbstractFileSystem:
    return fsspec.filesystem("gcs" if is_remote(path) else "file")


def _kind(path: PathLike) -> str | None:
    """Unlike `epath`'s and fsspec's own tests, this does not take a failed request for absence."""
    try:
        return _filesystem(path).info(os.fspath(path))["type"]
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_file(path: PathLike) -> bool:
    return _kind(path) == "file"


def is_folder(path: PathLike) -> bool:
    return _kind(path) == "directory"


def stamp(path: PathLike) -> tuple[int, str]:
    """A file's size, and the time when it last changed."""
    info = _filesystem(path).info(os.fspath(path))
    return info["size"], str(info.get("mtime"))


def file_sizes(folder: PathLike) -> dict[str, int]:
    """By name, from one listing."""
    entries = _filesystem(folder).ls(os.fspath(folder), detail=True)
    return {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}


def read_range(path: PathLike, start: int, stop: int) -> bytes:
    """One request for just these bytes. An opened file in a bucket reads megabytes ahead."""
    return _filesystem(path).cat_file(os.fspath(path), start, stop)


def matching(pattern: Path) -> list[Path]:
    if is_remote(pattern):
        return [Path(f"gs://{name}") for name in sorted(_filesystem(pattern).glob(str(pattern)))]
    return [Path(name) for name in sorted(glob.glob(str(pattern), recursive=True))]


def files_under(folder: Path) -> list[Path]:
    if is_remote(folder):
        return [Path(f"gs://{name}") for name in sorted(_filesystem(folder).find(str(folder)))]
    found = (
        Path(parent, name)
        for parent, _, names in os.walk(folder, followlinks=True)
        for name in names
    )
    return sorted(filter(is_file, found), key=str)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "calm-jax")


def create(path: PathLike, content: bytes) -> None:
    """Raises FileExistsError if the file is there. Of two that race, a bucket lets one succeed."""
    _filesystem(path).pipe_file(os.fspath(path), content, mode="create")
