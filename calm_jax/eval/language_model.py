"""Brier-1 to -4 and BrierLM of a language model on a stream of documents."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from calm_jax.cache import Branches
from calm_jax.core.sharding import constrain, split_batch
from calm_jax.errors import InputError
from calm_jax.eval.brier import ORDERS, brier, brier_lm
from calm_jax.eval.windows import IGNORED, Protocol, cut, mean_and_stderr, score_windows
from calm_jax.models.base import LanguageModel, require_window
from calm_jax.text.packing import pack
from calm_jax.text.tokenizer import Tokenizer


def continuations(
    model: LanguageModel, tokens: Int[Array, "batch n*k"], keys: PRNGKeyArray, samples: int
) -> Int[Array, "samples batch n 4"]:
    """Independent draws of the four tokens after each block of `tokens`, given a key per row.

    For K < 4 a draw spans several blocks, and each feeds on the ones drawn before it.
    """
    batch, length = tokens.shape
    hidden, trunks = model.extend(model.empty_caches(batch, length // model.block_size), tokens)

    def one_sample(number: Array) -> Array:
        def draw(hidden: Array, key: Array, depth: int) -> Array:
            return model.draw(hidden, jax.random.fold_in(key, number * ORDERS + depth), 1)[0]

        states, branches = hidden, tuple(map(Branches, trunks))
        blocks: list[Array] = []
        for depth in range(-(-ORDERS // model.block_size)):
            if blocks:
                states, branches = model.extend(branches, blocks[-1].reshape(batch, length))
            blocks.append(jax.vmap(draw, (0, 0, None))(states, keys, depth))
        return jnp.concatenate(blocks, -1)[..., :ORDERS]

    return lax.map(one_sample, jnp.arange(samples))


@functools.partial(jax.jit, static_argnames=("samples", "pad"))
def _score(
    model: LanguageModel, key: Array, windows: Array, numbers: Array, *, samples: int, pad: int
) -> tuple[Array, Array]:
    windows = split_batch(windows)
    prefixes, size = windows[:, :-ORDERS], model.block_size
    targets = windows[:, np.arange(size, prefixes.shape[1] + 1, size)[:, None] + np.arange(ORDERS)]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    scores = brier(continuations(model, jnp.maximum(prefixes, 0), keys, samples), targets)
    counted = jnp.cumprod((targets != IGNORED) & (targets != pad), -1)
    return constrain((scores * counted).sum(1)), constrain(counted.sum(1))


def evaluate_language_model(
    model: LanguageModel, tokenizer: Tokenizer, tokens: np.ndarray, protocol: Protocol
) -> dict[str, Any]:
    """Scores the start of every block but the first, in percent.

    Windows overlap by a block, since a window's first block is only context.
    """
    size = model.block_size
    require_window(protocol.window, size, model.context)
    stream = pack(tokens, model.packing, size, eos=tokenizer.eos, pad=tokenizer.pad)
    stride = protocol.window - size
    count = -(-(len(stream) - size) // stride)
    too_short = InputError(
        f"The data's {len(tokens)} tokens hold no {ORDERS}-gram after a first block of {size}."
    )
    if count < 1:
        raise too_short
    windows = cut(stream, stride + ORDERS, stride, min(count, protocol.max_windows or count))
    score = functools.partial(
        _score, model, jax.random.key(protocol.seed), samples=protocol.samples, pad=tokenizer.pad
    )
    sums, counts = score_windows(score, windows, protocol.batch_size)
    if not counts.sum(0).all():
        raise too_short
    mean, stderr = mean_and_stderr(sums, counts)
    return {
        "brier": (100 * mean).tolist(),
        "brier_stderr": [None] * ORDERS if stderr is None else (100 * stderr).tolist(),
        "brier_lm": brier_lm(mean),
        "positions": int(counts[:, 0].sum()),
        "windows": len(windows),
        "window": protocol.window,
        "samples": protocol.samples,
        "block_size": size,
    }
