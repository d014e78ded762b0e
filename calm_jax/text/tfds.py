"""Datasets that tensorflow-datasets has prepared as ArrayRecord, read without TensorFlow."""

import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from calm_jax._util.paths import as_path, is_file
from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder

PREFIX = "tfds:"

_RECORDS_PER_SOURCE, _RECORDS_PER_READ = 100_000, 256


@dataclasses.dataclass(frozen=True)
class Records:
    """A range of one split."""

    folder: str
    split: str
    start: int
    stop: int
    nbytes: int

    def __str__(self) -> str:
        return f"{PREFIX}{self.folder}@{self.split}[{self.start}:{self.stop}]"

    def read(self) -> Iterator[tuple[int, JsonObject]]:
        data = _builder(self.folder).as_data_source(self.split)
        for first in range(self.start, self.stop, _RECORDS_PER_READ):
            numbers = range(first, min(first + _RECORDS_PER_READ, self.stop))
            for number, record in zip(numbers, data.__getitems__(numbers), strict=True):
                yield number + 1, record


def find(name: str, held_out: bool) -> list[Records]:
    """For "tfds:NAME" or "tfds:NAME@SPLIT". NAME is in TFDS_DATA_DIR, or is a dataset's folder."""
    dataset, _, split = name.removeprefix(PREFIX).partition("@")
    builder = _builder(dataset)
    splits = builder.info.splits
    usual = ["validation", "valid", "test"] if held_out else ["train"]
    wanted = [split] if split else usual
    split = next((one for one in wanted if one in list(splits)), "")
    if not split:
        raise InputError(
            f"{name} has no split {wanted[0]!r}. Choose among {', '.join(splits)} with NAME@SPLIT."
        )
    count, nbytes = splits[split].num_examples, splits[split].num_bytes
    ranges = [
        (i, min(i + _RECORDS_PER_SOURCE, count)) for i in range(0, count, _RECORDS_PER_SOURCE)
    ]
    return [Records(builder.data_dir, split, i, j, nbytes * (j - i) // count) for i, j in ranges]


@functools.cache
def _builder(name: str) -> "DatasetBuilder":
    """Only ever opens files: `tfds.builder` would ask a public bucket about the dataset."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds  # slow to import
    from tensorflow_datasets.core import read_only_builder

    try:
        if is_file(as_path(name) / "dataset_info.json"):
            builder = tfds.builder_from_directory(name)
        else:
            builder = read_only_builder.builder_from_files(name)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(
            f"{PREFIX}{name} is not prepared, or not in TFDS_DATA_DIR. {error}"
        ) from None
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise InputError(
            f"{PREFIX}{name} is not stored as ArrayRecord. Prepare it with "
            "`tfds build --file_format=array_record`."
        )
    return builder
