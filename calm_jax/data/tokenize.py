"""Tokenizes a stream of documents on every core."""

import concurrent.futures
from collections.abc import Iterable, Iterator

import numpy as np

from calm_jax.data.shards import token_dtype
from calm_jax.errors import InputError
from calm_jax.text.readers import Piece
from calm_jax.text.tokenizer import Tokenizer

_BATCH_CHARACTERS, _BATCH_PIECES = 2**21, 8192

MIXED_KINDS = (
    "The input has both plain text and prompt and completion pairs. Prepare them apart; "
    "`calm train` can mix the two."
)


def tokenize(
    pieces: Iterable[Piece], tokenizer: Tokenizer, chat: bool = False
) -> Iterator[tuple[Piece, np.ndarray]]:
    """Each piece with its tokens, BOS and EOS included, and a pair's as `text.pairs` has them.

    While one batch is tokenized on every core, this thread reads the next and yields the last.
    """
    dtype = token_dtype(tokenizer)
    encode_prompt = tokenizer.encode_chat if chat else tokenizer.encode
    kinds: set[bool] = set()

    def encode(batch: list[Piece]) -> list[tuple[Piece, np.ndarray]]:
        encoded = []
        openings = iter(tokenizer.encode_pieces([p.text for p in batch if _opens(p)]))
        sequels = iter(tokenizer.encode_sequels([p.text for p in batch if not _opens(p)]))
        for piece in batch:
            ids = next(openings if _opens(piece) else sequels)
            if piece.starts_document:
                kinds.add(piece.prompt is None)
                _require_one_kind(kinds, chat)
            if piece.prompt is not None:
                ids = [*encode_prompt(piece.prompt), tokenizer.pad, *ids]
            elif piece.starts_document:
                ids = tokenizer.prefix + ids
            if piece.ends_document:
                ids = [*ids, tokenizer.eos]
            encoded.append((piece, np.array(ids, dtype)))
        return encoded

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        running = pool.submit(encode, [])
        for batch in _batches(pieces):
            previous, running = running, pool.submit(encode, batch)
            yield from previous.result()
        yield from running.result()


def _opens(piece: Piece) -> bool:
    return piece.starts_document and not piece.prompt


def _require_one_kind(is_plain: set[bool], chat: bool) -> None:
    if len(is_plain) > 1:
        raise InputError(MIXED_KINDS)
    if chat and True in is_plain:
        raise InputError("`chat` is for prompt and completion pairs, and this is plain text.")


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + len(piece.prompt or "")
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    yield batch
