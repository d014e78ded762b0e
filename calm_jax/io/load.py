"""One entry point for every stored model."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from calm_jax.core.sharding import shardings
from calm_jax.core.trees import with_arrays
from calm_jax.core.types import compute_dtype
from calm_jax.errors import InputError
from calm_jax.io import original, run
from calm_jax.io.stored import Stored, abstract_model
from calm_jax.paths import Path, PathLike, as_path, is_file
from calm_jax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Loaded:
    """A model ready for inference.

    Attributes:
        model: An `Autoencoder` or a `Calm`.
        tokenizer: The tokenizer that it trained with.
        window: The tokens in a training window, where the checkpoint records that.
    """

    model: Any
    tokenizer: Tokenizer
    window: int | None


def load(path: PathLike, *, dtype: DTypeLike | None = None) -> Loaded:
    """Loads a run's last checkpoint, `RUN/checkpoints/STEP`, or one in the original's format.

    Neither needs PyTorch, and no code in a checkpoint is run. Under `jax.set_mesh`, the weights
    are placed on that mesh.

    Args:
        dtype: For weights and computation. By default float32 on a CPU, and bfloat16 elsewhere.
    """
    folder, dtype = as_path(path), compute_dtype(dtype)
    stored = read_stored(folder)
    arrays = {name: np.asarray(array, dtype, "C") for name, array in stored.arrays.items()}
    model = with_arrays(abstract_model(stored.config, stored.autoencoder, dtype), arrays)
    tokenizer = Tokenizer.open(model_folder(folder))
    model, mesh = model.unstacked(), jax.sharding.get_mesh()
    placed = jax.device_put(model, None if mesh.empty else shardings(mesh, model))
    return Loaded(placed, tokenizer, stored.window)


def model_folder(path: Path) -> Path:
    """Where the config and the tokenizer of the model at `path` are."""
    run_folder = path.parent.parent
    if (
        path.parent.name == run.CHECKPOINTS
        and path.name.isdecimal()
        and run.MANIFEST.is_in(run_folder)
    ):
        return run_folder
    marks = run.MANIFEST.name, original.CONFIG_NAME
    if any(is_file(path / mark) for mark in marks):
        return path
    inside = sorted(str(file.parent) for mark in marks for file in path.glob(f"*/{mark}"))
    cause = f"has neither {' nor '.join(marks)}" if path.exists() else "does not exist"
    remedy = f"Did you mean {' or '.join(inside[:3])}?" if inside else "Give a run's folder."
    raise InputError(f"The model {path} {cause}. {remedy}")


def read_stored(path: Path) -> Stored:
    folder = model_folder(path)
    if run.MANIFEST.is_in(folder):
        return run.read_run(folder, None if folder == path else int(path.name))
    return original.read_original(folder)
