"""Tokenizes a stream of documents on every core."""

import concurrent.futures
from collections.abc import Iterable, Iterator

import numpy as np

from calm_jax.data.shards import token_dtype
from calm_jax.text.readers import Piece
from calm_jax.text.tokenizer import Tokenizer

_BATCH_CHARACTERS, _BATCH_PIECES = 2**21, 8192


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
