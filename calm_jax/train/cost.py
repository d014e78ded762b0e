"""What a training step costs."""

from flax import nnx

from calm_jax.io.stored import abstract_model
from calm_jax.train.config import TrainConfig
from calm_jax.train.tasks import Task


def step_flops(task: Task, config: TrainConfig) -> float:
    """The matrix products of the loss, its gradient and the optimiser."""
    model = abstract_model(config.model, task.autoencoder, task.dtype)
    tokens = config.data.batch_size * config.data.window
    return tokens * task.training_flops + config.optimizer.flops(nnx.state(model, nnx.Param))
