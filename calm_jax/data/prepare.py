"""From users' text to token shards, in one streaming pass."""

import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calm_jax.data.shards import MANIFEST, ShardWriter, token_dtype
from calm_jax.errors import InputError
from calm_jax.progress import progress
from calm_jax.storage import exclusive, require_empty
from calm_jax.text.files import find_files
from calm_jax.text.readers import Piece, Reader
from calm_jax.text.tokenizer import Tokenizer

TOKENIZER_SAMPLE = 2**26  # characters from the start of the corpus
HOLD_OUT_EVERY, HOLD_OUT_TOKENS = 20, 2**20
_BATCH_CHARACTERS, _BATCH_PIECES = 2**21, 8192
_STAGING = ".staging"


def read_pieces(files: Iterable[Path], reader: Reader) -> Iterator[Piece]:
    for file in files:
        yield from reader.pieces(file)


def tokenize(pieces: Iterable[Piece], tokenizer: Tokenizer) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each piece with its tokens, BOS and EOS included.

    While one batch is tokenized on every core, this thread reads the next and yields the last.
    """
    dtype = token_dtype(tokenizer)

    def encode(batch: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        encoded = []
        for piece, ids in zip(batch, tokenizer.encode_pieces([p.text for p in batch]), strict=True):
            ids = tokenizer.prefix * piece.starts_document + ids
            encoded.append((piece, np.array(ids + [tokenizer.eos] * piece.ends_document, dtype)))
        return encoded

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        running = pool.submit(encode, [])
        for batch in _batches(pieces):
            previous, running = running, pool.submit(encode, batch)
            yield from previous.result()
        yield from running.result()


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch


def _tokenizer_sample(pieces: Iterable[Piece]) -> Iterator[str]:
    characters = 0
    for piece in pieces:
        yield piece.text
        if (characters := characters + len(piece.text)) >= TOKENIZER_SAMPLE:
            return


def prepare(
    inputs: Sequence[str | Path],
    out: Path,
    *,
    valid: Sequence[str | Path] = (),
    hold_out: bool = True,
    tokenizer: Tokenizer | None = None,
    vocab_size: int = 2048,
    reader: Reader | None = None,
) -> dict[str, Any]:
    """Writes the prepared folder `out` and returns its counts.

    Without `valid`, and if `hold_out`, every 20th document goes to validation until that has a
    million tokens. Asking again for what `out` already holds does nothing.
    """
    reader = reader or Reader()
    valid_files = find_files(valid)
    elsewhere = {file.resolve() for file in valid_files}
    train_files = [
        file
        for file in find_files(inputs)
        if file.resolve() not in elsewhere and not file.resolve().is_relative_to(out.resolve())
    ]
    if not train_files:
        raise InputError("No file is left for training: each is under --valid or inside --out.")
    hold_out = hold_out and not valid_files
    stamps = [
        [(str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in files]
        for files in (train_files, valid_files)
    ]
    options = reader.text_field, reader.encoding, reader.skip_broken, hold_out
    request = json.dumps([stamps, options, tokenizer.fingerprint if tokenizer else vocab_size])
    request = hashlib.sha256(request.encode()).hexdigest()

    with exclusive(out):
        if not MANIFEST.is_in(out):
            with _staged(out) as staging:
                if tokenizer is None:
                    sample = read_pieces(train_files, dataclasses.replace(reader))
                    tokenizer = Tokenizer.train(_tokenizer_sample(sample), vocab_size)
                sources = [read_pieces(files, reader) for files in (train_files, valid_files)]
                splits = _write_splits(staging, sources, tokenizer, hold_out)
                tokenizer.save(staging)
                facts = {"vocab_size": tokenizer.vocab_size, "dtype": token_dtype(tokenizer).str}
                origin = {"request": request, "skipped": dict(reader.skipped)}
                MANIFEST.write(staging, {**facts, **origin, "splits": splits})
        manifest = MANIFEST.read(out)
    if manifest["request"] != request:
        raise InputError(
            f"{out} holds data prepared from other files or with other options. "
            "Choose another --out, or delete it."
        )
    counts = {
        name: {key: split[key] for key in ("documents", "tokens")}
        for name, split in manifest["splits"].items()
    }
    totals = {key: sum(c[key] for c in counts.values()) for key in ("documents", "tokens")}
    skipped = {"skipped": sum(manifest["skipped"].values()), "skipped_as": manifest["skipped"]}
    return {**totals, **counts, **skipped, "vocab_size": manifest["vocab_size"], "path": str(out)}


def _write_splits(
    folder: Path,
    sources: list[Iterator[Piece]],
    tokenizer: Tokenizer,
    hold_out: bool,
) -> dict[str, Any]:
    train, valid = ShardWriter(folder, "train"), ShardWriter(folder, "valid")
    with contextlib.closing(train), contextlib.closing(valid), progress("Tokens", None) as advance:
        for home, pieces in zip((train, valid), sources, strict=True):
            for piece, tokens in tokenize(pieces, tokenizer):
                if piece.starts_document:
                    its_turn = (train.documents + valid.documents + 1) % HOLD_OUT_EVERY == 0
                    held = hold_out and its_turn and valid.tokens < HOLD_OUT_TOKENS
                    writer = valid if held else home
                writer.write(tokens, ends_document=piece.ends_document)
                advance(len(tokens))
    if not train.documents:
        raise InputError("The input holds no text: every file or record is empty or was skipped.")
    return {"train": train.describe(), "valid": valid.describe()}


@contextlib.contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """A folder whose files move into `out` on success, the manifest last."""
    staging = out / _STAGING
    # A finished staging folder means that an earlier move was interrupted.
    if not MANIFEST.is_in(staging):
        require_empty(out, "prepared data")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    try:
        yield staging
    except BaseException:
        shutil.rmtree(staging)
        raise
    for file in sorted(staging.iterdir(), key=lambda file: file.name == MANIFEST.name):
        file.replace(out / file.name)
    staging.rmdir()
