"""The training loss on validation text."""

import functools

import jax
import numpy as np

from calm_jax.core.sharding import constrain, split_batch
from calm_jax.eval.windows import EvalSettings, cut, pair_windows, score_windows
from calm_jax.models import Model
from calm_jax.text.packing import pack
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.tasks import TrainingTask


@functools.partial(jax.jit, static_argnums=0)
def _score(
    task: TrainingTask, model: Model, key: jax.Array, windows: jax.Array, numbers: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # The last batch repeats its last window, and the copies must not count.
    is_copy = numbers == jax.numpy.r_[-1, numbers[:-1]]
    windows = jax.numpy.where(is_copy[:, None] & (windows >= 0), ~windows, windows)
    loss = task.loss(model, split_batch(windows), key, split_batch(numbers), False)
    first = jax.numpy.arange(len(numbers)) == 0
    return constrain(first * loss.total), constrain(first * loss.weight)


def validation_loss(
    task: TrainingTask,
    model: Model,
    tokenizer: Tokenizer,
    tokens: np.ndarray,
    settings: EvalSettings,
) -> float:
    """With the same draws at every step, so that the curve shows the model and not the noise."""
    size, window = model.config.block_size, settings.window
    windows = pair_windows(tokens, tokenizer, settings, size, task.packing)
    if windows is None:
        stream = pack(tokens, task.packing, size, eos=tokenizer.eos, pad=tokenizer.pad)
        count = max(len(stream) // window, 1)
        windows = cut(stream, window, window, min(count, settings.max_windows or count))
    score = functools.partial(_score, task, model, jax.random.key(settings.seed))
    totals, weights = score_windows(score, windows, settings.batch_size)
    return float(totals.sum() / max(weights.sum(), 1))
