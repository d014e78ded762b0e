"""The training loop."""

import contextlib
import functools
import math
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from calm_jax.core.mesh import batch_shards, sharding
from calm_jax.core.trees import with_arrays
from calm_jax.core.types import compute_dtype
from calm_jax.data.batches import require_one_batch, training_batches
from calm_jax.data.shards import Corpus
from calm_jax.errors import InputError, TrainingError
from calm_jax.io import checkpoints
from calm_jax.io.load import read_stored
from calm_jax.io.run import CHECKPOINTS
from calm_jax.io.stored import abstract_model
from calm_jax.models import Autoencoder, AutoencoderConfig
from calm_jax.progress import progress, stderr
from calm_jax.storage import exclusive
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import TrainConfig
from calm_jax.train.metrics import MetricsLog, read_metrics
from calm_jax.train.run_folder import open_run
from calm_jax.train.step import TrainState, init_state, train_step
from calm_jax.train.tasks import TASKS, Task


def train(
    config: TrainConfig, corpus: Corpus, out: Path, mesh: Mesh, autoencoder: Path | None = None
) -> dict[str, Any]:
    """Trains up to `config.steps`, from the last checkpoint in `out` if there is one."""
    task, frozen = _make_task(config, corpus, autoencoder)
    if config.data.batch_size % batch_shards(mesh):
        raise InputError(
            f"A batch of {config.data.batch_size} does not split over {batch_shards(mesh)} "
            "devices. Change --batch-size or --mesh."
        )
    require_one_batch(corpus, config.data.batch_size, config.data.window)
    with exclusive(out):
        done = open_run(out, config, corpus, frozen)
        if done:
            stderr.print(f"{out} is at step {done:,} of {config.steps:,}.")
        if done < config.steps:
            with jax.set_mesh(mesh):
                state = _initial_state(task, config, frozen, out, done, mesh)
                _run_steps(task, config, corpus, out, state, done, mesh)
    rows = read_metrics(out)
    step = max(done, config.steps)
    tokens = step * config.data.batch_size * config.data.window
    last = next((row for row in rows if row["step"] == step), {})
    return {
        "step": step,
        "loss": last.get("loss", math.nan),
        "tokens": tokens,
        "tokens_per_second": float(np.median([row["tokens_per_second"] for row in rows] or [0])),
        "train_flops": tokens * task.flops_per_token,
        "path": str(out),
    }


def _make_task(
    config: TrainConfig, corpus: Corpus, path: Path | None
) -> tuple[Task, Autoencoder | None]:
    kind, tokenizer, dtype = config.model.kind, corpus.tokenizer, compute_dtype(config.dtype)
    if TASKS[kind].needs_autoencoder != (path is not None):
        raise InputError(
            f"A model of kind {kind} takes no --autoencoder."
            if path
            else "This model needs --autoencoder. Train one first, with the preset "
            "tiny-autoencoder or autoencoder."
        )
    if config.model.vocab_size < tokenizer.vocab_size:
        raise InputError(
            f"model.vocab_size is {config.model.vocab_size}, and the tokenizer of "
            f"{corpus.folder} has {tokenizer.vocab_size} entries. Leave the key out."
        )
    frozen = None
    if path:
        stored = read_stored(path)
        if not isinstance(stored.config, AutoencoderConfig):
            raise InputError(f"--autoencoder {path} is a {stored.config.kind} model.")
        Tokenizer.open(path).require_same(tokenizer, str(path), str(corpus.folder))
        arrays = {name: np.asarray(array, np.float32) for name, array in stored.arrays.items()}
        frozen = with_arrays(abstract_model(stored.config, None, dtype), arrays)
    window = config.data.window
    return TASKS[kind](config.model, frozen and frozen.config, window, tokenizer.pad, dtype), frozen


def _keys(config: TrainConfig) -> jax.Array:
    """One for the parameters and one for the steps."""
    return jax.random.split(jax.random.key(config.seed))


def _initial_state(
    task: Task, config: TrainConfig, frozen: Autoencoder | None, out: Path, done: int, mesh: Mesh
) -> TrainState:
    init = jax.jit(
        functools.partial(init_state, task, config.optimizer), out_shardings=sharding(mesh)
    )
    if not done:
        return init(_keys(config)[0], frozen)
    template = init.eval_shape(_keys(config)[0], frozen)._asdict()
    return TrainState(
        *(checkpoints.restore(out / CHECKPOINTS, done, *item) for item in template.items())
    )


def _run_steps(
    task: Task,
    config: TrainConfig,
    corpus: Corpus,
    out: Path,
    state: TrainState,
    done: int,
    mesh: Mesh,
) -> None:
    data, key, by_batch = config.data, _keys(config)[1], sharding(mesh, "batch")
    batches = training_batches(
        corpus,
        batch_size=data.batch_size,
        window=data.window,
        packing=task.packing,
        block_size=config.model.block_size,
        seed=config.seed,
        steps=range(done, config.steps),
    )
    update = jax.jit(
        functools.partial(train_step, task, config.optimizer),
        out_shardings=sharding(mesh),
        donate_argnums=0,
    )
    shape = jax.ShapeDtypeStruct((data.batch_size, data.window), np.int32, sharding=by_batch)
    compiled = update.lower(state, shape, key, done).compile()

    with (
        checkpoints.saver(out / CHECKPOINTS) as saver,
        contextlib.closing(MetricsLog(out, done)) as log,
        progress(f"Training {config.model.kind}", config.steps, done) as advance,
    ):
        since = time.perf_counter()
        for step, tokens in enumerate(batches, done + 1):
            state, metrics = compiled(state, jax.device_put(tokens, by_batch), key, step - 1)
            saving = step % config.checkpoint_every == 0 or step == config.steps
            # Only reading the metrics waits for the device.
            if saving or step % config.log_every == 0:
                values = {name: float(value) for name, value in metrics.items()}
                if not all(map(math.isfinite, values.values())):
                    raise TrainingError(
                        f"The loss or its gradient is not finite at step {step}. Earlier "
                        "checkpoints are untouched. Try a lower optimizer.lr."
                    )
                now = time.perf_counter()
                speed = (step - done) * tokens.size / (now - since)
                log.write(
                    step, {**values, "tokens": step * tokens.size, "tokens_per_second": speed}
                )
                advance(step - done, f"loss {values['loss']:.3f}  {speed:,.0f} tokens/s")
                done, since = step, now
            if saving:
                saver.save(step, **state._asdict())
