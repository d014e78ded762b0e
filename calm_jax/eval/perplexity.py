"""The perplexity of a token model."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from calm_jax.cache import CacheFormat
from calm_jax.core.sharding import constrain, split_batch
from calm_jax.errors import InputError
from calm_jax.eval.windows import Protocol, mean_and_stderr, pair_windows, score_windows
from calm_jax.models import Transformer
from calm_jax.models.base import branches, require_window
from calm_jax.text.pairs import IGNORED, unmarked
from calm_jax.text.tokenizer import Tokenizer

_SHORTEST = 64  # tokens, to which a short document is padded


def _losses(model: Transformer, tokens: Array, kv: CacheFormat) -> Array:
    if not kv.bits:
        return model.loss(tokens)

    def loss(pair: tuple[Array, Array]) -> Array:
        logits = model.logits(pair[0])
        return jax.nn.logsumexp(logits, -1) - logits[jnp.arange(len(tokens)), pair[1]]

    hidden, _ = model.extend(branches(model, kv), tokens)
    by_position = hidden.swapaxes(0, 1), jnp.roll(tokens, -1, -1).T
    return jax.lax.map(loss, by_position, batch_size=_SHORTEST).T[:, :-1]


@functools.partial(jax.jit, static_argnums=1)
def _score(model: Transformer, kv: CacheFormat, windows: Array, _: Array) -> tuple[Array, Array]:
    windows = split_batch(windows)
    counted = windows[:, 1:] >= 0
    losses = jnp.where(counted, _losses(model, unmarked(windows), kv), 0)
    return constrain(losses.sum(-1)), constrain(counted.sum(-1))


def _document_windows(
    tokens: np.ndarray, window: int, eos: int, keep_eos: bool
) -> Iterator[np.ndarray]:
    """The first window of each document, then the second of each, and so on."""
    documents = np.split(tokens, np.flatnonzero(tokens == eos) + 1)
    documents = documents if keep_eos else [document[document != eos] for document in documents]
    while documents := [document for document in documents if len(document) > 1]:
        yield from (document[:window] for document in documents)
        documents = [document[window - 1 :] for document in documents]


def evaluate_perplexity(
    model: Any, tokenizer: Tokenizer, tokens: np.ndarray, protocol: Protocol
) -> dict[str, Any]:
    """exp of the mean −log p of every token but each document's first."""
    if not isinstance(model, Transformer):
        raise InputError("Perplexity needs likelihoods, which only a token model has.")
    require_window(protocol.window, 1, model.context)
    windows: Any = pair_windows(tokens, tokenizer, protocol, 1, model.packing)
    if windows is None:
        found = _document_windows(tokens, protocol.window, tokenizer.eos, model.packing != "paper")
        windows = itertools.islice(found, protocol.max_windows)

    def padded_length(window: np.ndarray) -> int:
        """One of a few, each of which is compiled."""
        return min(max(2 ** (len(window) - 1).bit_length(), _SHORTEST), protocol.window)

    scored, score = [], functools.partial(_score, model, protocol.kv)
    for length, group in itertools.groupby(sorted(windows, key=len), padded_length):
        rows = np.array([np.pad(w, (0, length - len(w)), constant_values=IGNORED) for w in group])
        scored.append(score_windows(score, rows, protocol.batch_size))
    if not scored:
        raise InputError("No document of the data has a second token to predict.")
    sums, counts = map(np.concatenate, zip(*scored, strict=True))
    mean, stderr = mean_and_stderr(sums, counts)
    return {
        "perplexity": math.exp(mean),
        "cross_entropy": float(mean),
        "cross_entropy_stderr": stderr and float(stderr),
        "tokens": int(counts.sum()),
        "windows": len(sums),
        "window": protocol.window,
    }
