"""The tokens to evaluate on, from a prepared folder or straight from text."""

from collections.abc import Sequence

import numpy as np

from calm_jax.data.shards import MANIFEST, Corpus
from calm_jax.data.tokenize import tokenize
from calm_jax.errors import InputError
from calm_jax.paths import as_path
from calm_jax.text.readers import Reader
from calm_jax.text.sources import find_sources
from calm_jax.text.tokenizer import Tokenizer

MAX_TOKENS = 2**26  # they are held in memory


def evaluation_tokens(
    inputs: Sequence[str],
    tokenizer: Tokenizer,
    model: str,
    reader: Reader,
    limit: int | None,
    documents: int | None = None,
) -> tuple[np.ndarray, str]:
    """The first `limit` tokens of `inputs`, and what they are: "valid", "train" or "text".

    Text is read no further than its first `documents`.
    """
    stop = min(limit or MAX_TOKENS + 1, MAX_TOKENS + 1)
    if any(MANIFEST.is_in(as_path(name)) for name in inputs):
        if len(inputs) > 1:
            raise InputError("Give --data one prepared folder, or else text alone.")
        corpus = Corpus.open(inputs[0])
        tokenizer.require_same(corpus.tokenizer, model, inputs[0])
        source, split = ("valid", corpus.valid) if len(corpus.valid) else ("train", corpus.train)
        tokens = split[:stop]
    else:
        parts, count, ended = [np.empty(0, np.int32)], 0, 0
        pieces = reader.pieces(find_sources(inputs, held_out=True))
        for piece, part in tokenize(pieces, tokenizer, reader.chat):
            parts.append(part.astype(np.int32))
            count, ended = count + len(part), ended + piece.ends_document
            if count >= stop or ended == documents:
                break
        source, tokens = "text", np.concatenate(parts)[:stop]
    if not len(tokens):
        raise InputError(f"{', '.join(inputs)} holds no text.")
    if len(tokens) > MAX_TOKENS:
        raise InputError(f"The data has over {MAX_TOKENS:,} tokens. Limit it with --max-windows.")
    return tokens, source
