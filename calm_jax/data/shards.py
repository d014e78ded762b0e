"""The prepared format: each split is one stream of token ids, cut into flat files.

A flat file needs no index, so any window is one ranged read, whatever the window's size.
"""

import bisect
import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Sequence
from typing import Self

import numpy as np

from calm_jax._store.digests import digest_of, running_digest
from calm_jax._store.manifests import Manifest
from calm_jax._store.storage import durable, write_atomically
from calm_jax._util.paths import Path, PathLike, as_path, file_sizes
from calm_jax._util.types import JsonObject
from calm_jax.data.shard_sums import BlockSums, CheckedShard
from calm_jax.errors import InputError
from calm_jax.text.tokenizer import Tokenizer

MANIFEST = Manifest("calm-data.json", version=1)
SPLITS = "train", "valid"
SHARD_TOKENS = MAX_PAIR_TOKENS = 2**28

_CHECKED_WHOLE, _SPOT_CHECKS = 2**23, 16  # tokens, and places


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if tokenizer.vocab_size <= 2**16 else "<u4")


class ShardWriter(contextlib.ExitStack):
    """Appends tokens to files that start with `prefix`, moving on whenever one is full."""

    NAME = re.compile(r"(train|valid)-\d{5,}-\d{3,}\.(bin|sums)")

    def __init__(self, folder: Path, prefix: str) -> None:
        super().__init__()
        self._folder, self._prefix = folder, prefix
        self._shards: list[JsonObject] = []
        self._digest = running_digest()
        self.documents = self.tokens = 0

    def write(self, tokens: np.ndarray, *, ends_document: bool) -> None:
        if not self._shards or self._shards[-1]["tokens"] >= SHARD_TOKENS:
            self.close()
            self._open(f"{self._prefix}-{len(self._shards):03}")
        content = tokens.tobytes()
        self._file.write(content)
        self._sums.add(content)
        self._digest.update(content)
        self._shards[-1]["tokens"] += len(tokens)
        self.tokens += len(tokens)
        self.documents += ends_document

    def _open(self, stem: str) -> None:
        self._shards.append({"file": f"{stem}.bin", "sums": f"{stem}.sums", "tokens": 0})
        self._sums = sums = BlockSums()
        self.callback(lambda: write_atomically(self._folder / f"{stem}.sums", sums.to_bytes()))
        self._file = self.enter_context(durable(self._folder / f"{stem}.bin"))

    def describe(self) -> JsonObject:
        counts = {"documents": self.documents, "tokens": self.tokens}
        return {**counts, "sha256": self._digest.hexdigest(), "shards": self._shards}


def merge_splits(parts: list[JsonObject]) -> JsonObject:
    """The description of several writers' tokens, one after another."""
    return {
        "documents": sum(part["documents"] for part in parts),
        "tokens": sum(part["tokens"] for part in parts),
        "sha256": digest_of("".join(part["sha256"] for part in parts)),
        "shards": [shard for part in parts for shard in part["shards"]],
    }


class Split:
    """A stream of tokens that is sliced like an array and read only where it is sliced."""

    def __init__(
        self, folder: Path, description: JsonObject, dtype: np.dtype, vocab_size: int
    ) -> None:
        shards = description["shards"]
        self.sha256: str = description["sha256"]
        self._dtype = dtype
        self._shards = [
            CheckedShard(
                folder / s["file"], s.get("sums") and folder / s["sums"], dtype, vocab_size
            )
            for s in shards
        ]
        self._starts = list(itertools.accumulate((s["tokens"] for s in shards), initial=0))
        sizes = file_sizes(folder)
        for shard in shards:
            if sizes.get(shard["file"]) != shard["tokens"] * dtype.itemsize:
                raise InputError(
                    f"{folder / shard['file']} is missing or cut off. Copy or prepare it again."
                )
            if "sums" in shard and shard["sums"] not in sizes:
                raise InputError(f"{folder / shard['sums']} is missing. Copy or prepare it again.")
        self._check_at_start()

    def _check_at_start(self) -> None:
        """All of a small split, and some places of a large one."""
        if len(self) <= _CHECKED_WHOLE:
            self[:]
            return
        for place in np.linspace(0, len(self) - 1, _SPOT_CHECKS, dtype=np.int64).tolist():
            self[place : place + 1]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        at, stop, _ = span.indices(len(self))
        parts = [np.empty(0, self._dtype)]
        while at < stop:
            shard = bisect.bisect_right(self._starts, at) - 1
            count = min(stop, self._starts[shard + 1]) - at
            parts.append(self._shards[shard].read(at - self._starts[shard], count))
            at += count
        return np.concatenate(parts).astype(np.int32)


@dataclasses.dataclass(frozen=True)
class Corpus:
    """A prepared folder. `valid` may be empty."""

    folder: Path
    tokenizer: Tokenizer
    train: Split
    valid: Split
    has_pairs: bool  # of a prompt and a completion, in place of documents

    @classmethod
    def open(cls, path: PathLike) -> Self:
        folder = as_path(path)
        if not MANIFEST.is_in(folder):
            cause = "is not prepared data, or not finished" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {cause}. Make it with `calm prepare`.")
        manifest = MANIFEST.read(folder)
        MANIFEST.require_unchanged(folder, manifest)
        form = np.dtype(manifest["dtype"]), manifest["vocab_size"]
        train, valid = (Split(folder, manifest["splits"][s], *form) for s in SPLITS)
        return cls(folder, Tokenizer.open(folder), train, valid, manifest["pairs"] > 0)


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Corpora with one tokenizer, and the share of the training windows that each supplies."""

    corpora: list[Corpus]
    shares: list[float]

    @classmethod
    def open(cls, folders: Sequence[PathLike], weights: Sequence[float] | None = None) -> Self:
        """By default a corpus weighs as much as it has tokens."""
        first, *others = corpora = [Corpus.open(folder) for folder in folders]
        for other in others:
            first.tokenizer.require_same(other.tokenizer, str(first.folder), str(other.folder))
        weights = weights or [len(corpus.train) for corpus in corpora]
        if len(weights) != len(corpora) or not all(0 < weight < math.inf for weight in weights):
            raise InputError(f"`mix` needs {len(corpora)} numbers above 0, one for each `data`.")
        return cls(corpora, [weight / sum(weights) for weight in weights])

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpora[0].tokenizer

    def passes(self, tokens: int) -> float:
        """Over all the training text, by a run that reads so many."""
        return tokens / sum(len(corpus.train) for corpus in self.corpora)

    def require_one_batch(self, batch_size: int, window: int) -> None:
        for corpus, share in zip(self.corpora, self.shares, strict=True):
            windows = math.ceil(batch_size * share)
            if corpus.has_pairs and len(corpus.train) > MAX_PAIR_TOKENS:
                raise InputError(
                    f"{corpus.folder} has {len(corpus.train):,} tokens of pairs, which are held "
                    f"in memory. The limit is {MAX_PAIR_TOKENS:,}."
                )
            if not corpus.has_pairs and len(corpus.train) < windows * window:
                raise InputError(
                    f"{corpus.folder} has {len(corpus.train):,} training tokens, and one batch "
                    f"needs {windows * window:,} ({windows} windows of {window}). Add text, or "
                    "lower `batch_size` or data.window."
                )
