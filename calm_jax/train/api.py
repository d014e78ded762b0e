"""`preset` and `train_model`"""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from calm_jax._util.config import flatten
from calm_jax._util.paths import Path, PathLike, as_path, several
from calm_jax._util.results import LooseResult
from calm_jax.core.mesh import as_mesh, read_mesh
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.io.load import locate
from calm_jax.io.run import MANIFEST
from calm_jax.io.stored import Stored
from calm_jax.text import tfds
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import Overrides, TrainConfig, as_assignments, load_config, preset_of
from calm_jax.train.inputs import model_defaults, open_data, read_model, run_config
from calm_jax.train.resuming import Begun
from calm_jax.train.trainer import rehearse, train


def preset(
    name: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    tokenizer: Tokenizer | None = None,
    **keys: Any,
) -> TrainConfig:
    """A preset or a YAML file as a config, for `train_model` or for a loop of your own.

    Args:
        name: Such as "tiny-calm" or "calm-m".
        overrides: Changes, by their keys. The end of a key is enough if only one key ends so.
        tokenizer: Gives the size of the vocabulary, which is otherwise Llama 3's.
        **keys: More overrides.

    >>> config = preset("tiny-calm", {"backbone.layers": 4}, lr=1e-3)
    >>> config.model.backbone.layers, config.optimizer.lr
    (4, 0.001)
    """
    defaults = {"vocab_size": tokenizer.vocab_size} if tokenizer else None
    changes = as_assignments({**(overrides or {}), **keys})
    return load_config(os.fspath(name), changes, defaults=defaults)


def train_model(
    config: PathLike | TrainConfig,
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    overrides: Overrides = (),
    autoencoder: PathLike | None = None,
    init: PathLike | None = None,
    mix: Sequence[float] | None = None,
    mesh: str | Mesh | None = None,
    profile: range | None = None,
    wandb: str | None = None,
    dry_run: bool = False,
    **keys: Any,
) -> LooseResult:
    """Trains a model, or resumes doing so, as `calm train` does.

    On several hosts, call `jax.distributed.initialize` first, and then this on each.

    Args:
        config: A preset's name, a YAML file, or what `preset` gave.
        data: Prepared folders, or "tfds:NAME".
        out: The run's folder.
        overrides: Changes to a named config, as for `preset`.
        autoencoder: The frozen one of a CALM model.
        init: A model to fine-tune or to convert.
        mix: A weight for each of `data`. By default its size.
        mesh: Such as "fsdp=4,tensor=2". By default all devices share the batch.
        profile: Steps to record for TensorBoard.
        wandb: A project of Weights & Biases to log to.
        dry_run: Whether only to check the config and the inputs. Nothing is written.
        **keys: More overrides, such as `steps=100`. One that is None changes nothing.

    Returns:
        The last `step` and `loss`, `tokens`, `tokens_per_second` and `train_flops`.

    Example:
        ```python
        calm_jax.train_model("tiny-autoencoder", "data/mine", "runs/autoencoder")
        calm_jax.train_model("tiny-calm", "data/mine", "runs/calm", autoencoder="runs/autoencoder")
        ```
    """
    if wandb and not importlib.util.find_spec("wandb"):
        raise InputError("`wandb` needs the wandb package. Install calm-jax[wandb].")
    if isinstance(mesh, str):
        read_mesh(mesh)
    flags = {key: value for key, value in keys.items() if value is not None}
    changes, run = as_assignments(overrides) + as_assignments(flags), as_path(out)
    if isinstance(config, TrainConfig) and changes:
        raise InputError("Overrides go with a config's name. Give these to `preset` instead.")
    names = [os.fspath(name) for name in several(data)]
    if dry_run and any(name.startswith(tfds.PREFIX) for name in names):
        raise InputError("`dry_run` needs prepared folders, since it prepares nothing.")
    if not init and not isinstance(config, TrainConfig):
        check_early(os.fspath(config), changes, run)
    paths = [locate(name) if name else None for name in (autoencoder, init)]
    mixture = open_data(names, mix, run, paths[0] or paths[1])
    frozen, start = (read_model(path, mixture) if path else None for path in paths)
    if isinstance(config, TrainConfig):
        name, config = None, _fitted(config, mixture, run, frozen, start)
    else:
        name = preset_of(os.fspath(config))
        config = run_config(os.fspath(config), changes, mixture, run, frozen, start)
    if dry_run:
        return LooseResult(rehearse(config, mixture, run, autoencoder=frozen, init=start))
    summary = train(
        config,
        mixture,
        run,
        as_mesh(mesh),
        autoencoder=frozen,
        init=start,
        profile=profile,
        wandb=wandb,
        preset=name,
    )
    return LooseResult(summary)


def check_early(name: str, overrides: Sequence[str], out: PathLike) -> None:
    """A mistake in a new run's config should wait neither for the data nor for other hosts."""
    if not MANIFEST.is_in(as_path(out)):
        load_config(name, overrides)


def _fitted(
    config: TrainConfig, data: Mixture, out: Path, autoencoder: Stored | None, init: Stored | None
) -> TrainConfig:
    """A whole config, with what follows from the run's inputs and from its past."""
    if init:
        _require_same_backbone(config, init.config)
    elif config.model.vocab_size == type(config.model).vocab_size:  # left as it was
        sized = dataclasses.replace(config.model, **model_defaults(data, autoencoder))
        config = dataclasses.replace(config, model=sized)
    begun = Begun.find(out)
    return begun.resumed_as(config) if begun else config


def _require_same_backbone(config: TrainConfig, stored: Any) -> None:
    """Settings such as `rope_theta` change no weight's shape, and so would pass unnoticed."""
    if not (hasattr(config.model, "backbone") and hasattr(stored, "backbone")):
        return
    ours, theirs = (flatten(one.backbone.to_dict()) for one in (config.model, stored))
    differing = [key for key in theirs if ours.get(key) != theirs[key]]
    if differing:
        key = differing[0]
        raise InputError(
            f"backbone.{key} is {ours.get(key)} in the config and {theirs[key]} in `init`. Give "
            "the preset by its name, which then takes that model's settings."
        )
