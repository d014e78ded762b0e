"""Which files are banks, and what each one's system is called if its rows do not say."""

import collections
import os
from collections.abc import Iterable

from calm_jax._store.storage import is_ours
from calm_jax._util.paths import Path, PathLike, absolute, as_path, files_under, is_folder, matching
from calm_jax.answers.banks.layouts import attempt_rows
from calm_jax.answers.banks.source import BankFile, Notes, ReadOptions
from calm_jax.errors import InputError
from calm_jax.text.files import format_suffix
from calm_jax.text.records import CSV_SUFFIXES, GRADED_MARK, JSON_SUFFIXES

_SUFFIXES = *JSON_SUFFIXES, *CSV_SUFFIXES, ".parquet", ".eval", ".npz", ".npy"
_OFTEN_OTHERS = ".json", ".npz", ".npy"  # tools leave settings and results beside their banks


def find_banks(names: Iterable[PathLike], options: ReadOptions, notes: Notes) -> list[Path]:
    """Each file in a folder that might have been a bank, and is not, gets a note."""
    found: dict[str, Path] = {}
    for path in map(as_path, names):
        files = [path] if path.exists() else matching(path)
        if is_folder(path):
            files = [file for file in files_under(path) if format_suffix(file) in _SUFFIXES]
            for file in [file for file in files if not _is_bank(file, options)]:
                notes.add(f"{file} does not read as a bank, and is left out.")
                files.remove(file)
        files = [file for file in files if file.suffix != ".settings"]
        if not files:
            raise InputError(f"There is no bank at {path}. Give JSON Lines, CSV or Parquet files.")
        found |= {str(absolute(file)): file for file in files}
    return list(found.values())


def is_graded(file: Path) -> bool:
    """Whether `calm score` wrote it, from other banks."""
    return file.suffix in (".jsonl", ".csv") and is_ours(file, GRADED_MARK)


def default_names(files: list[Path]) -> list[str]:
    """Each file's stem, with as much of its path as tells it from the others."""
    names = [_stem(file.name, file) for file in files]
    namesakes = collections.defaultdict(list)
    for place, name in enumerate(names):
        namesakes[name].append(place)
    for places in namesakes.values():
        if len(places) == 1:
            continue
        paths = [os.path.abspath(files[place]) for place in places]
        root, folders = os.path.commonpath(paths), len({*map(os.path.dirname, paths)})
        for place, path in zip(places, paths, strict=True):
            name = os.path.relpath(path, root)
            names[place] = _stem(name, files[place]) if folders == len(paths) else name
    return names


def folder_names(files: list[Path]) -> list[str]:
    """Likewise for each file's folder."""
    folders = [absolute(file).parent for file in files]
    namesakes = collections.defaultdict(set)
    for folder in folders:
        namesakes[folder.name].add(str(folder))
    roots = {name: os.path.commonpath(list(x)) for name, x in namesakes.items() if len(x) > 1}
    return [os.path.relpath(x, roots[x.name]) if x.name in roots else x.name for x in folders]


def _stem(name: str, file: Path) -> str:
    return name[: name.lower().rfind(format_suffix(file))]


def _is_bank(file: Path, options: ReadOptions) -> bool:
    if format_suffix(file) not in _OFTEN_OTHERS:
        return True
    try:
        return next(attempt_rows(BankFile(file, "", options)), None) is not None
    except InputError:
        return False
