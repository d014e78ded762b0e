"""The prepared format: each split is one stream of token ids, cut into flat files.

A flat file needs no index, so any window is one ranged read, whatever the window's size.
"""

import bisect
import dataclasses
import hashlib
import itertools
import os
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from calm_jax.errors import InputError
from calm_jax.storage import Manifest
from calm_jax.text.tokenizer import Tokenizer

MANIFEST = Manifest("calm-data.json", version=1)
SHARD_TOKENS = 2**28


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


class ShardWriter:
    """Appends tokens to a split, starting a new file whenever one is full."""

    def __init__(self, folder: Path, split: str) -> None:
        self._folder, self._split = folder, split
        self._file: BinaryIO | None = None
        self._shards: list[dict[str, Any]] = []
        self._digest = hashlib.sha256()
        self.documents = self.tokens = 0

    def write(self, tokens: np.ndarray, *, ends_document: bool) -> None:
        if self._file is None or self._shards[-1]["tokens"] >= SHARD_TOKENS:
            self.close()
            self._shards.append({"file": f"{self._split}-{len(self._shards):05}.bin", "tokens": 0})
            self._file = (self._folder / self._shards[-1]["file"]).open("wb")
        self._file.write(tokens.data)
        self._digest.update(tokens.data)
        self._shards[-1]["tokens"] += len(tokens)
        self.tokens += len(tokens)
        self.documents += ends_document

    def close(self) -> None:
        if self._file is not None:
            with self._file as file:
                self._file = None
                file.flush()
                os.fsync(file.fileno())

    def describe(self) -> dict[str, Any]:
        counts = {"documents": self.documents, "tokens": self.tokens}
        return {**counts, "sha256": self._digest.hexdigest(), "shards": self._shards}


class Split:
    """A stream of tokens that is sliced like an array and read only where it is sliced."""

    def __init__(self, folder: Path, description: dict[str, Any], dtype: np.dtype) -> None:
        shards = description["shards"]
        self.sha256: str = description["sha256"]
        self._dtype = dtype
        self._files = [folder / shard["file"] for shard in shards]
        self._starts = list(itertools.accumulate((s["tokens"] for s in shards), initial=0))
        for file, shard in zip(self._files, shards, strict=True):
            if not file.is_file() or file.stat().st_size != shard["tokens"] * dtype.itemsize:
                raise InputError(f"{file} is missing or cut off. Copy or prepare the data again.")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        at, stop, _ = span.indices(len(self))
        parts = [np.empty(0, self._dtype)]
        while at < stop:
            shard = bisect.bisect_right(self._starts, at) - 1
            count = min(stop, self._starts[shard + 1]) - at
            with self._files[shard].open("rb") as file:
                file.seek((at - self._starts[shard]) * self._dtype.itemsize)
                parts.append(np.frombuffer(file.read(count * self._dtype.itemsize), self._dtype))
            at += count
        return np.concatenate(parts).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A prepared folder. `valid` may be empty."""

    folder: Path
    tokenizer: Tokenizer
    train: Split
    valid: Split

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not MANIFEST.is_in(folder):
            cause = "is not prepared data" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {cause}. Make it with: calm prepare INPUT --out DIR")
        manifest = MANIFEST.read(folder)
        dtype = np.dtype(manifest["dtype"])
        train, valid = (Split(folder, manifest["splits"][s], dtype) for s in ("train", "valid"))
        return cls(folder, Tokenizer.open(folder), train, valid)
