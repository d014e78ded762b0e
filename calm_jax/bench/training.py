"""The whole training step, on random tokens."""

import time

import jax
import numpy as np
from jax.sharding import Mesh

from calm_jax.bench.models import random_weights
from calm_jax.bench.roofline import Work
from calm_jax.bench.workload import Workload
from calm_jax.core.types import compute_dtype
from calm_jax.io.stored import abstract_model
from calm_jax.plan.memory import compiled_bytes
from calm_jax.train import program
from calm_jax.train.config import TrainConfig
from calm_jax.train.plan import assumed_autoencoder
from calm_jax.train.tasks import TASKS


def training(name: str, config: TrainConfig, mesh: Mesh) -> Workload:
    dtype, frozen = compute_dtype(config.dtype), assumed_autoencoder(config.model, name)
    task = TASKS[config.model.family](config.model, frozen, config.data.window, -1, dtype)
    program.require_even_batch(config, mesh)
    autoencoder = (
        random_weights(abstract_model(frozen, None, dtype), config.seed) if frozen else None
    )
    state = program.fresh_state(task, config, autoencoder, None, mesh)
    batch, rng = program.abstract_batch(config, mesh), np.random.default_rng(config.seed)
    ids = rng.integers(config.model.vocab_size, size=batch.shape, dtype=np.int32)
    tokens, start = jax.device_put(ids, batch.sharding), time.perf_counter()
    step = program.compile_step(task, config, state, mesh)
    compile_seconds = time.perf_counter() - start

    def run() -> float:
        nonlocal state
        start = time.perf_counter()
        state, _ = jax.block_until_ready(step(state, tokens, np.int32(0)))
        return time.perf_counter() - start

    flops = ids.size * task.training_flops / mesh.size
    facts = {
        "model": name,
        "batch_size": config.data.batch_size,
        "window": config.data.window,
        "peak_bytes": compiled_bytes(step),
        "flops_per_device": flops,
    }
    return Workload(run, ids.size, [Work(flops, 0)], compile_seconds, facts)
