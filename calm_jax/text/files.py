"""From the files, folders and globs that a user names to a list of files."""

import glob
from collections.abc import Iterable
from pathlib import Path

from calm_jax.errors import InputError
from calm_jax.text.tokenizer import CONFIG_NAME, FILE_NAME


def find_files(inputs: Iterable[str | Path]) -> list[Path]:
    """Each file once, in the order given, and sorted within a folder or a glob."""
    found: dict[Path, Path] = {}
    for name in inputs:
        path = Path(name).expanduser()
        matches = (
            [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
        )
        files = [file for match in matches for file in _files_under(match)]
        if not files:
            cause = "holds no regular file" if matches else "does not exist"
            raise InputError(f"{name} {cause}. Give files, folders or globs of text.")
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _files_under(path: Path) -> list[Path]:
    """Hidden files, and a tokenizer kept beside the text, are no part of a corpus."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and file.name not in (FILE_NAME, CONFIG_NAME)
        and not any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)
    )
