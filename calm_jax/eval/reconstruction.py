"""How many tokens survive an autoencoder."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from calm_jax.core.sharding import constrain, split_batch
from calm_jax.eval.windows import IGNORED, Protocol, cut, score_windows
from calm_jax.models import Autoencoder
from calm_jax.models.base import require_whole_blocks
from calm_jax.text.packing import pack
from calm_jax.text.tokenizer import Tokenizer


@functools.partial(jax.jit, static_argnames="pad")
def _score(
    model: Autoencoder, key: Array, windows: Array, numbers: Array, *, pad: int
) -> tuple[Array, Array]:
    windows = split_batch(windows)
    mean, log_std = model.encode(jnp.maximum(windows, 0))
    noise = jax.vmap(lambda n: jax.random.normal(jax.random.fold_in(key, n), mean.shape[1:]))(
        numbers
    )
    decoded = model.decode(jnp.stack([mean, mean + jnp.exp(log_std) * noise], 1))
    counted = ((windows != IGNORED) & (windows != pad))[:, None]
    correct = decoded.reshape(len(windows), 2, -1) == windows[:, None]
    return constrain((correct & counted).sum(-1)), constrain(counted.sum(-1))


def evaluate_autoencoder(
    model: Autoencoder, tokenizer: Tokenizer, tokens: np.ndarray, protocol: Protocol
) -> dict[str, Any]:
    """The share of tokens decoded correctly from the posterior's mean, and from a draw of it."""
    size, window = model.config.block_size, protocol.window
    require_whole_blocks(window, size, "The window")
    stream = pack(tokens, "documents", size, eos=tokenizer.eos, pad=tokenizer.pad)
    count = -(-len(stream) // window)
    windows = cut(stream, window, window, min(count, protocol.max_windows or count))
    score = functools.partial(_score, model, jax.random.key(protocol.seed), pad=tokenizer.pad)
    correct, counts = score_windows(score, windows, protocol.batch_size)
    from_mean, from_draw = (correct.sum(0) / counts.sum()).tolist()
    return {
        "reconstruction_accuracy": from_mean,
        "sampled_reconstruction_accuracy": from_draw,
        "tokens": int(counts.sum()),
        "windows": len(windows),
    }
