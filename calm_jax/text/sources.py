"""From the INPUTs that a user names to a list of things to read."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from calm_jax._util.paths import (
    Path,
    PathLike,
    absolute,
    as_path,
    files_under,
    is_file,
    matching,
    stamp,
)
from calm_jax.errors import InputError
from calm_jax.text import hub_datasets, tfds
from calm_jax.text.hub_datasets import HubFile
from calm_jax.text.tokenizer import CONFIG_NAME, FILE_NAME

_NOT_TEXT = FILE_NAME, CONFIG_NAME, "dataset_info.json"

Source: TypeAlias = Path | tfds.Records | HubFile


def find_sources(inputs: Iterable[PathLike], *, held_out: bool = False) -> list[Source]:
    """Each source once, in the order given, and sorted within a folder or a glob.

    `held_out` chooses a data set's split where the name has none.
    """
    found: dict[str, Source] = {}
    for name in map(str, inputs):
        sources: Sequence[Source]
        if name.startswith(hub_datasets.PREFIX):
            sources = hub_datasets.streamed(
                name, ("validation", "test") if held_out else ("train",)
            )
        elif name.startswith(tfds.PREFIX):
            sources = tfds.find(name, held_out)
        else:
            sources = _find_files(name)
        for source in sources:
            found.setdefault(identity(source), source)
    return list(found.values())


def identity(source: Source) -> str:
    return str(source) if isinstance(source, tfds.Records | HubFile) else str(absolute(source))


def size_and_version(source: Source) -> tuple[int, str]:
    if isinstance(source, HubFile):
        return source.nbytes, source.version
    return (source.nbytes, "") if isinstance(source, tfds.Records) else stamp(source)


def _find_files(name: str) -> list[Path]:
    path = as_path(name)
    if is_file(path / "calm-data.json"):
        raise InputError(f"{name} is already prepared. Train on it as it is; several can be mixed.")
    globbed = not path.exists()
    matches = [m for m in matching(path) if m.name not in _NOT_TEXT] if globbed else [path]
    files = [file for match in matches for file in _corpus_files(match)]
    if not files:
        cause = "holds no regular file" if matches else "does not exist"
        raise InputError(f"{name} {cause}. Give files, folders or globs of text.")
    return files


def _corpus_files(path: Path) -> list[Path]:
    """Hidden files, and a tokenizer kept beside the text, are no part of a corpus."""
    if not path.is_dir():
        return [path] if is_file(path) else []
    return [
        file
        for file in files_under(path)
        if file.name not in _NOT_TEXT
        and not any(part.startswith((".", "__pycache__")) for part in file.parts[len(path.parts) :])
    ]
