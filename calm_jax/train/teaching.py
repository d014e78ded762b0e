"""Opens a run's teacher, and says what it costs."""

import dataclasses

import jax
import numpy as np
from jax.sharding import Mesh

from calm_jax.errors import InputError
from calm_jax.io.load import place
from calm_jax.io.stored import Stored
from calm_jax.models import (
    AnyModelConfig,
    BlockTransformer,
    BlockTransformerConfig,
    CalmConfig,
    Transformer,
    TransformerConfig,
)
from calm_jax.models.teacher import Curriculum, Teacher
from calm_jax.plan import flops
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import TeacherConfig, TrainConfig
from calm_jax.train.tasks import TrainingTask
from calm_jax.weights.packed import is_packed


def make_teacher(
    stored: Stored | None, tokenizer: Tokenizer | None, task: TrainingTask, config: TrainConfig
) -> Teacher | None:
    """With its arrays on the host. A compressed one stays compressed."""
    if stored is None or tokenizer is None:
        require_untaught(config)
        return None
    model = stored.model(task.dtype)
    size = config.model.block_size
    if config.model.family == "autoencoder":
        raise InputError("An autoencoder takes no `teacher`, since it predicts nothing.")
    if not isinstance(model, Transformer | BlockTransformer):
        raise _without_likelihoods(stored.config)
    if isinstance(model, BlockTransformer) and model.block_size != size:
        raise InputError(
            f"`teacher` writes blocks of {model.block_size}, and this model of {size}. Only a "
            "token model can teach another K."
        )
    if model.context < task.window:
        raise InputError(
            f"`teacher` has a context of {model.context:,} tokens, and the window is "
            f"{task.window:,}. Set window={model.context // size * size}."
        )
    curriculum = Curriculum(
        block_size=size,
        vocab_size=config.model.vocab_size,
        pad=tokenizer.pad,
        ends=tokenizer.stops if task.packing == "documents" else (),
        temperature=1.0 if config.head_takes_temperature else config.teacher.temperature,
        weight=config.teacher.weight,
        draws=_needs_draws(config),
    )
    return Teacher(model, curriculum)


def _without_likelihoods(teacher: AnyModelConfig) -> InputError:
    return InputError(
        f"`teacher` is of kind {teacher.kind}, which has no likelihoods to teach. Give a token "
        "model or a block decoder."
    )


def require_untaught(config: TrainConfig) -> None:
    if config.teacher != TeacherConfig():
        raise InputError("teacher.temperature and teacher.weight need a `teacher`.")


def _needs_draws(config: TrainConfig) -> bool:
    """A CALM head averages over a block's earlier tokens, so those need the temperature too."""
    if not isinstance(config.model, CalmConfig) or config.head_takes_temperature:
        return False
    return config.teacher.temperature != 1 or not config.model.head.learns_distributions


def trained_temperature(teacher: Teacher, config: TrainConfig) -> float:
    """The student's. The teacher may have had a teacher of its own."""
    return config.teacher.temperature * teacher.model.config.trained_temperature


def on_mesh(teacher: Teacher, task: TrainingTask, mesh: Mesh) -> Teacher:
    with jax.set_mesh(mesh):
        return dataclasses.replace(teacher, model=place(teacher.model, task.dtype))


def as_shapes(teacher: Teacher, task: TrainingTask) -> Teacher:
    """Those that `on_mesh` would give its arrays."""

    def shapes(node: np.ndarray) -> object:
        dtype = None if is_packed(node) else task.dtype
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype or x.dtype), node)

    return jax.tree.map(shapes, teacher, is_leaf=is_packed)


def planned_teacher_flops(teacher: AnyModelConfig, config: TrainConfig) -> float:
    """Of a whole run, from the configs alone."""
    if not isinstance(teacher, TransformerConfig | BlockTransformerConfig):
        raise _without_likelihoods(teacher)
    drawn = config.model.block_size if _needs_draws(config) else 0
    tokens = config.steps * config.data.tokens
    return tokens * flops.teacher_flops(teacher, config.data.window, drawn)


def teacher_flops(teacher: Teacher | None, task: TrainingTask) -> float:
    """For a token of the student's text."""
    if teacher is None:
        return 0.0
    return flops.teacher_flops(teacher.model.config, task.window, teacher.drawn_tokens)
