"""The perplexity of a model with likelihoods."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from calm_jax.cache import CacheFormat
from calm_jax.core.sharding import constrain, split_batch
from calm_jax.errors import InputError
from calm_jax.eval.scores import PerplexityScores
from calm_jax.eval.windows import EvalSettings, mean_and_stderr, pair_windows, score_windows
from calm_jax.models.base import LanguageModel, branches, require_window
from calm_jax.text.pairs import IGNORED, unmarked
from calm_jax.text.tokenizer import Tokenizer

_SHORTEST = 64  # tokens, to which a short document is padded


@runtime_checkable
class _HasLikelihoods(Protocol):
    def __call__(self, tokens: Array) -> Array: ...

    def loss_given(self, hidden: Array, tokens: Array) -> Array: ...


@functools.partial(jax.jit, static_argnums=(1, 2))
def _score(
    model: LanguageModel, kv: CacheFormat, pad: int, windows: Array, _: Array
) -> tuple[Array, Array]:
    if not isinstance(model, _HasLikelihoods):
        raise InputError("Perplexity needs likelihoods, which CALM does not have.")
    windows, size = split_batch(windows), model.block_size
    tokens, targets = unmarked(windows), windows[:, size:]
    hidden = model.extend(branches(model, kv), tokens)[0] if kv.bits else model(tokens)
    counted = (targets >= 0) & ((targets != pad) | (size == 1))  # only blocks are padded
    losses = jnp.where(counted, model.loss_given(hidden, tokens), 0)
    return constrain(losses.sum(-1)), constrain(counted.sum(-1))


def _document_windows(
    model: LanguageModel, tokenizer: Tokenizer, tokens: np.ndarray, window: int
) -> Iterator[np.ndarray]:
    """The first window of each document, then the second of each, and so on.

    A document's first token is filled up to a block, as a prompt is, so that K changes nothing in
    which tokens are scored.
    """
    size, eos, filler = model.block_size, tokenizer.eos, tokenizer.filler(model.packing)
    documents = np.split(tokens, np.flatnonzero(tokens == eos) + 1)
    if model.packing == "paper":
        documents = [document[document != eos] for document in documents]
    documents = [np.pad(document, (size - 1, 0), constant_values=filler) for document in documents]
    while documents:
        documents = [document for document in documents if len(document) > size]
        yield from (document[:window] for document in documents)
        documents = [document[window - size :] for document in documents]


def evaluate_perplexity(
    model: LanguageModel, tokenizer: Tokenizer, tokens: np.ndarray, protocol: EvalSettings
) -> PerplexityScores:
    """exp of the mean −log p of every token but each document's first."""
    size = model.block_size
    require_window(protocol.window, size, model.context)
    windows: Iterable[np.ndarray] | None
    windows = pair_windows(tokens, tokenizer, protocol, size, model.packing)
    if windows is None:
        found = _document_windows(model, tokenizer, tokens, protocol.window)
        windows = itertools.islice(found, protocol.max_windows)

    def padded_length(window: np.ndarray) -> int:
        """One of a few, each of which is compiled."""
        length = max(2 ** (len(window) - 1).bit_length(), _SHORTEST)
        return min(length + -length % size, protocol.window)

    score = functools.partial(_score, model, protocol.kv, tokenizer.pad)
    scored = []
    for length, group in itertools.groupby(sorted(windows, key=len), padded_length):
        rows = np.array([np.pad(w, (0, length - len(w)), constant_values=IGNORED) for w in group])
        scored.append(score_windows(score, rows, protocol.batch_size))
    if not scored:
        raise InputError("No document of the data has a second token to predict.")
    sums, counts = map(np.concatenate, zip(*scored, strict=True))
    mean, stderr = mean_and_stderr(sums, counts)
    return PerplexityScores(
        perplexity=math.exp(mean),
        cross_entropy=float(mean),
        cross_entropy_stderr=None if stderr is None else float(stderr),
        tokens=int(counts.sum()),
        windows=len(sums),
        window=protocol.window,
    )
