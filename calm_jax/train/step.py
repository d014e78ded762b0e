"""The training step, as a pure function."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from calm_jax.train.optimizer import OptimizerConfig
from calm_jax.train.tasks import Task


class TrainState(NamedTuple):
    model: Any
    optimizer: optax.OptState


def init_state(
    task: Task, optimizer: OptimizerConfig, key: PRNGKeyArray, autoencoder: Any
) -> TrainState:
    model = task.init(key, autoencoder)
    return TrainState(model, optimizer.build().init(nnx.state(model, nnx.Param)))


def train_step(
    task: Task,
    optimizer: OptimizerConfig,
    state: TrainState,
    tokens: Int[Array, "batch window"],
    key: PRNGKeyArray,
    steps_done: Int[Array, ""],
) -> tuple[TrainState, dict[str, Array]]:
    """One update. Its random draws depend on `key` and `steps_done` alone."""
    structure, params, *frozen = nnx.split(state.model, nnx.Param, ...)

    def mean_loss(params: nnx.State) -> tuple[Array, dict[str, Array]]:
        model = nnx.merge(structure, params, *frozen)
        total, weight, metrics = task.loss(model, tokens, jax.random.fold_in(key, steps_done))
        return jax.tree.map(lambda x: x / jnp.maximum(weight, 1), (total, metrics))

    (loss, metrics), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    updates, optimizer_state = optimizer.build().update(grads, state.optimizer, params)
    model = nnx.merge(structure, optax.apply_updates(params, updates), *frozen)
    progress = {"grad_norm": optax.tree.norm(grads), "lr": optimizer.learning_rate(steps_done)}
    return TrainState(model, optimizer_state), {"loss": loss, **metrics, **progress}
