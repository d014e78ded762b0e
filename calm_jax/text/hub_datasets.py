"""A data set on Hugging Face, named as hf:OWNER/NAME[/CONFIG][:SPLIT]."""

import collections
import contextlib
import dataclasses
import glob
import pathlib
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import IO

import fsspec

from calm_jax._util.paths import Path, files_under
from calm_jax._util.types import JsonObject
from calm_jax._util.yaml_files import parse_yaml
from calm_jax.errors import InputError
from calm_jax.text import hub
from calm_jax.text.cells import listed
from calm_jax.text.files import format_suffix
from calm_jax.text.records import CSV_SUFFIXES, JSON_SUFFIXES

PREFIX = "hf:"

_NAME = re.compile(r"hf:(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<config>[^:]+))?(?::(?P<split>[\w.-]+))?")
_ONLY = ""  # among the usual splits, the only one that a data set has
_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)
# Each kind of table, in the order in which `datasets` prefers them.
_FORMATS = {".parquet": "parquet", **dict.fromkeys(JSON_SUFFIXES, "json")}
_FORMATS |= {**{suffix: suffix for suffix in CSV_SUFFIXES}, ".txt": "text"}


@dataclasses.dataclass(frozen=True)
class HubFile:
    """One that is read as a stream, and never stored. It stands in for a `Path`."""

    repo: str
    file: str
    nbytes: int
    version: str

    def __str__(self) -> str:
        return f"{PREFIX}{self.repo}/{self.file}"

    @property
    def suffix(self) -> str:
        return pathlib.PurePosixPath(self.file).suffix

    @property
    def stem(self) -> str:
        return pathlib.PurePosixPath(self.file).stem

    def open(self, mode: str) -> IO[bytes]:
        import huggingface_hub  # slow to import

        return huggingface_hub.HfFileSystem().open(f"datasets/{self.repo}/{self.file}", mode)


def downloaded(name: str, usual_splits: tuple[str, ...]) -> list[Path]:
    """The files of one split, in Hugging Face's cache. Offline, the cache's files are all."""
    repo, _, _ = _parts(name)
    folder = hub.download(repo, ["README.md"], "dataset")
    try:
        names, is_whole = list(_listing(repo)), True
    except InputError:
        names = ["/".join(file.parts[len(folder.parts) :]) for file in files_under(folder)]
        is_whole = False
        if set(names) <= {"README.md"}:
            raise
    chosen = _split_files(name, folder, names, (*usual_splits, _ONLY), is_whole)
    folder = hub.download(repo, list(map(glob.escape, chosen)), "dataset")
    return [folder / file for file in chosen]


def streamed(name: str, usual_splits: tuple[str, ...]) -> list[HubFile]:
    """A data set's only split is never taken for one that is held out from training."""
    repo, _, _ = _parts(name)
    folder, files = hub.download(repo, ["README.md"], "dataset"), _listing(repo)
    usual = (*usual_splits, _ONLY) if "train" in usual_splits else usual_splits
    return [files[file] for file in _split_files(name, folder, files, usual)]


def _parts(name: str) -> tuple[str, str | None, str | None]:
    parts = _NAME.fullmatch(name)
    if not parts:
        raise InputError(f"Cannot read {name}. Write hf:OWNER/NAME[/CONFIG][:SPLIT].")
    return parts["repo"], parts["config"], parts["split"]


def _listing(repo: str) -> dict[str, HubFile]:
    from huggingface_hub.hf_api import HfApi, RepoFile  # slow to import

    with hub.naming_refusals(repo):
        tree = list(HfApi().list_repo_tree(repo, recursive=True, repo_type="dataset"))
    files = [entry for entry in tree if isinstance(entry, RepoFile)]
    return {file.path: HubFile(repo, file.path, file.size, file.blob_id) for file in files}


def _split_files(
    name: str,
    folder: Path,
    names: Iterable[str],
    usual_splits: tuple[str, ...],
    is_whole: bool = True,
) -> list[str]:
    """Those of `names` that `datasets.load_dataset` would read. `folder` has the card."""
    from datasets import data_files  # slow to import

    _, config, split = _parts(name)
    settings = _config(folder / "README.md", config, name)
    declared = settings.get("data_files")
    tables = [file for file in names if format_suffix(Path(file)) in _FORMATS]
    found: list[str] = []
    with _empty_copy(tables) as root:
        base = f"{root}/{settings.get('data_dir') or ''}".rstrip("/")
        try:
            splits = (
                data_files.sanitize_patterns(declared)
                if declared
                else data_files.get_data_patterns(base)
            )
        except (FileNotFoundError, ValueError) as error:
            cause = str(error).replace(root, name)
            raise InputError(f"{name} has no tables that can be read: {cause}") from None
        if not (is_whole or declared or splits == data_files.DEFAULT_PATTERNS_ALL):
            # The only split in the cache need not be the data set's only one.
            usual_splits = tuple(usual for usual in usual_splits if usual != _ONLY)
        for pattern in splits[_chosen_split(split, splits, usual_splits, name)]:
            if pattern.startswith("/") or ":" in pattern:
                raise InputError(f"{name} has its data elsewhere, at {pattern}. Download it.")
            with contextlib.suppress(FileNotFoundError):
                matches = data_files.resolve_pattern(pattern, base)
                found += [
                    match.partition(root.removeprefix("memory://"))[2][1:] for match in matches
                ]
    if not found:
        raise InputError(f"{name} has no table in that split. Download its files and name those.")
    found = list(dict.fromkeys(found))
    return found if declared else _of_one_format(found)


def _chosen_split(
    split: str | None, splits: Iterable[str], usual_splits: tuple[str, ...], name: str
) -> str:
    """`datasets` counts a file that is named dev or val as validation, and so on."""
    from datasets.data_files import SPLIT_KEYWORDS

    known = {str(key): key for key in splits}
    wanted = [split] if split else list(usual_splits)
    wanted += [str(key) for key, words in SPLIT_KEYWORDS.items() if split in words]
    for candidate in wanted:
        if candidate in known:
            return known[candidate]
    if _ONLY in wanted and len(known) == 1:
        return next(iter(splits))
    raise InputError(f"{name} has the splits {listed(known)}. Name one after a colon.")


def _of_one_format(files: list[str]) -> list[str]:
    """The same table often comes in several. `datasets` takes the format with the most files."""
    formats = {file: _FORMATS[format_suffix(Path(file))] for file in files}
    counts = collections.Counter(formats.values())
    commonest = max(_FORMATS.values(), key=counts.__getitem__)
    return [file for file in files if formats[file] == commonest]


@contextlib.contextmanager
def _empty_copy(names: Iterable[str]) -> Iterator[str]:
    """A folder in memory with files of these names, so that patterns cost no requests."""
    memory, root = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    memory.pipe({f"{root}/{name}": b"" for name in (".root", *names)})
    try:
        yield root
    finally:
        memory.rm(root, recursive=True)


def _config(card: Path, config: str | None, name: str) -> JsonObject:
    """From the `configs` at the top of a data set's card. Without any, `config` is a folder."""
    top = _FRONT_MATTER.match(card.read_text()) if card.exists() else None
    settings = parse_yaml(top[1], str(card)) if top else None
    if not isinstance(settings, dict) or not settings.get("configs"):
        return {"data_dir": config}
    configs = {str(one.get("config_name", "default")): one for one in settings["configs"]}
    defaults = [key for key, one in configs.items() if key == "default" or one.get("default")]
    config = config or next(iter(configs if len(configs) == 1 else defaults), None)
    if config not in configs:
        raise InputError(f"{name} has the configs {listed(configs)}. Write hf:OWNER/NAME/CONFIG.")
    return configs[config]
