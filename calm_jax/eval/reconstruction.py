"""How many tokens survive an autoencoder, and what its latent space is like."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from calm_jax.core.sharding import constrain, split_batch
from calm_jax.eval.scores import ReconstructionScores
from calm_jax.eval.windows import EvalSettings, cut, pair_windows, score_windows
from calm_jax.models import BaseAutoencoder
from calm_jax.models.base import into_blocks, require_whole_blocks
from calm_jax.text.packing import pack
from calm_jax.text.pairs import unmarked
from calm_jax.text.tokenizer import Tokenizer

NOISE_LEVELS = 0.25, 0.5, 1.0

_COLLAPSED = 0.01  # nats of mean KL, below which a dimension is as good as the prior


@functools.partial(jax.jit, static_argnames=("pad", "levels"))
def _score(
    model: BaseAutoencoder,
    key: Array,
    windows: Array,
    numbers: Array,
    *,
    pad: int,
    levels: tuple[float, ...],
) -> tuple[Array, ...]:
    windows = split_batch(windows)
    mean, log_std = model.encode(unmarked(windows))
    std = jnp.exp(log_std)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
    noise = jax.vmap(lambda key: jax.random.normal(key, mean.shape[1:]))(keys)
    blocks = into_blocks(windows, model.config.block_size)
    counted = (blocks >= 0) & (blocks != pad)
    correct = lax.map(
        lambda latents: ((model.decode(latents) == blocks) & counted).sum((1, 2)),
        jnp.stack([mean, mean + std * noise, *(mean + level * noise for level in levels)]),
    )
    kl = (mean**2 + std**2 - 1) / 2 - log_std
    used = counted.any(-1, keepdims=True)
    sums = correct.T, counted.sum((1, 2)), (std * used).sum(1), (kl * used).sum(1), used.sum(1)
    return jax.tree.map(constrain, sums)


def evaluate_autoencoder(
    model: BaseAutoencoder,
    tokenizer: Tokenizer,
    tokens: np.ndarray,
    protocol: EvalSettings,
    noise_levels: Sequence[float] = (),
) -> ReconstructionScores:
    """The share of tokens decoded correctly, and statistics of the posterior.

    They are decoded from the mean, from a draw, and from the mean plus noise of each level.
    """
    size, window = model.config.block_size, protocol.window
    require_whole_blocks(window, size, "The window")
    windows = pair_windows(tokens, tokenizer, protocol, size, "documents")
    if windows is None:
        stream = pack(tokens, "documents", size, eos=tokenizer.eos, pad=tokenizer.pad)
        count = -(-len(stream) // window)
        windows = cut(stream, window, window, min(count, protocol.max_windows or count))
    key, levels = jax.random.key(protocol.seed), tuple(noise_levels)
    score = functools.partial(_score, model, key, pad=tokenizer.pad, levels=levels)
    totals = (part.sum(0) for part in score_windows(score, windows, protocol.batch_size))
    correct, counted, std, kl, blocks = totals
    from_mean, from_draw, *under_noise = (correct / counted).tolist()
    return ReconstructionScores(
        reconstruction_accuracy=from_mean,
        sampled_reconstruction_accuracy=from_draw,
        accuracy_under_noise=dict(zip(map(str, levels), under_noise, strict=True)),
        std=float(np.mean(std / blocks)),
        kl=float(np.sum(kl / blocks)),
        collapsed_dimensions=int(np.sum(kl / blocks < _COLLAPSED)),
        latent_size=model.config.latent_size,
        tokens=int(counted),
        windows=len(windows),
    )
