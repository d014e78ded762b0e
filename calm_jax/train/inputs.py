"""Opens what a run trains on, and checks that the pieces belong together."""

from collections.abc import Sequence

import numpy as np

from calm_jax.core.hosts import on_every_host, on_leader
from calm_jax.core.trees import with_arrays
from calm_jax.core.types import compute_dtype
from calm_jax.data.prepare import prepare
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.io.load import model_folder, read_stored
from calm_jax.io.stored import abstract_model
from calm_jax.models import Autoencoder, AutoencoderConfig
from calm_jax.paths import Path, as_path
from calm_jax.text import tfds
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import TrainConfig
from calm_jax.train.run_folder import PREPARED_PREFIX
from calm_jax.train.tasks import TASKS, Task


def open_data(
    names: Sequence[str], weights: Sequence[float] | None, out: Path, autoencoder: Path | None
) -> Mixture:
    """A `tfds:` name is prepared inside the run, once, with the tokenizer of what goes with it."""
    tokenized = [as_path(name) for name in names if not name.startswith(tfds.PREFIX)]
    if autoencoder:
        tokenized.append(as_path(on_every_host(lambda: str(model_folder(autoencoder)))[0]))

    def prepare_datasets() -> list[str]:
        folders = list(names)
        for number, name in enumerate(names):
            if name.startswith(tfds.PREFIX):
                folder = out / f"{PREPARED_PREFIX}{number}"
                prepare(
                    [name], folder, tokenizer=Tokenizer.open(tokenized[0]) if tokenized else None
                )
                tokenized.append(folder)
                folders[number] = str(folder)
        return folders

    folders, opened = on_leader(prepare_datasets), []
    on_every_host(lambda: opened.append(Mixture.open(folders, weights)))  # one may lack a folder
    return opened[0]


def make_task(
    config: TrainConfig, data: Mixture, path: Path | None
) -> tuple[Task, Autoencoder | None]:
    """The task, and the autoencoder at `path` that it is to freeze."""
    kind, tokenizer, dtype = config.model.kind, data.tokenizer, compute_dtype(config.dtype)
    folder = str(data.corpora[0].folder)
    if TASKS[kind].needs_autoencoder != (path is not None):
        raise InputError(
            f"A model of kind {kind} takes no --autoencoder."
            if path
            else "This model needs --autoencoder. Train one first, with the preset "
            "tiny-autoencoder or autoencoder."
        )
    if config.model.vocab_size < tokenizer.vocab_size:
        raise InputError(
            f"model.vocab_size is {config.model.vocab_size}, and the tokenizer of {folder} has "
            f"{tokenizer.vocab_size} entries. Leave the key out."
        )
    data.require_one_batch(config.data.batch_size, config.data.window)
    frozen = None
    if path:
        stored = read_stored(path)
        if not isinstance(stored.config, AutoencoderConfig):
            raise InputError(f"--autoencoder {path} is a {stored.config.kind} model.")
        Tokenizer.open(home := model_folder(path)).require_same(tokenizer, str(home), folder)
        arrays = {name: np.asarray(array, np.float32) for name, array in stored.arrays.items()}
        frozen = with_arrays(abstract_model(stored.config, None, dtype), arrays)
    window = config.data.window
    return TASKS[kind](config.model, frozen and frozen.config, window, tokenizer.pad, dtype), frozen
