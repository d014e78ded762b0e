"""Opens what a run trains on, and checks that the pieces belong together."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from calm_jax._util.paths import Path, as_path
from calm_jax._util.progress import warn
from calm_jax.core.hosts import on_every_host, on_leader
from calm_jax.core.trees import with_arrays
from calm_jax.core.types import compute_dtype
from calm_jax.data.batches import training_batches
from calm_jax.data.prepare import prepare
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.io.load import model_folder, read_stored
from calm_jax.io.run import MANIFEST, PREPARED_PREFIX
from calm_jax.io.stored import Stored, abstract_model
from calm_jax.models import (
    Autoencoder,
    AutoencoderConfig,
    BlockTransformerConfig,
    CalmConfig,
    TransformerConfig,
)
from calm_jax.text import tfds
from calm_jax.text.pairs import unmarked
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import TrainConfig, edition_of, kind_of, load_config
from calm_jax.train.resuming import Begun
from calm_jax.train.tasks import TASKS, TrainingTask

_CHECKED_WINDOWS, _CHECKED_TOKENS = 16, 256  # of the data, on which an autoencoder is tried


def open_data(
    names: Sequence[str], weights: Sequence[float] | None, out: Path, model: Path | None
) -> Mixture:
    """A `tfds:` name is prepared inside the run, once, with the tokenizer of what goes with it."""
    tokenized = [as_path(name) for name in names if not name.startswith(tfds.PREFIX)]
    if model:
        tokenized.append(as_path(on_every_host(lambda: str(model_folder(model)))[0]))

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


class GivenWeights(NamedTuple):
    """The weights that a run is given, each as a float32 model on the host."""

    autoencoder: Autoencoder | None  # to freeze
    model: Any  # to go on from or to convert, if any


def read_model(path: Path, data: Mixture) -> Stored:
    """The model at `path`, expanded if compressed. It must share the tokenizer of `data`."""
    stored, home = read_stored(path).expanded(), model_folder(path)
    Tokenizer.open(home).require_same(data.tokenizer, str(home), str(data.corpora[0].folder))
    return stored


def model_defaults(data: Mixture, autoencoder: Stored | None) -> dict[str, Any]:
    """The sizes that follow from the inputs, for a config that leaves them out."""
    return {
        "vocab_size": autoencoder.config.vocab_size if autoencoder else data.tokenizer.vocab_size
    }


def is_conversion(init: Stored | None, autoencoder: Stored | None, kind: str | None) -> bool:
    """A token model becomes CALM if it comes with an autoencoder, or else a block decoder."""
    is_token_model = bool(init and isinstance(init.config, TransformerConfig))
    return is_token_model and (bool(autoencoder) or kind == BlockTransformerConfig.kind)


def run_config(
    name: str,
    overrides: Sequence[str],
    data: Mixture,
    out: Path,
    autoencoder: Stored | None = None,
    init: Stored | None = None,
) -> TrainConfig:
    """The config `name` for the run at `out`, with what follows from its inputs."""
    defaults, given = model_defaults(data, autoencoder), init and init.config
    if given and is_conversion(init, autoencoder, kind_of(name)):
        given, defaults["tied"] = given.backbone, given.tied
    frozen = autoencoder and autoencoder.config

    def resolve(edition: int | None) -> TrainConfig:
        return load_config(
            name,
            overrides,
            defaults=defaults,
            model=given,
            autoencoder=frozen if isinstance(frozen, AutoencoderConfig) else None,
            edition=edition,
        )

    begun = Begun.find(out)
    if begun:
        return begun.resumed_by(name, overrides, resolve)
    return resolve(on_leader(lambda: edition_of(MANIFEST, out)))


def make_task(
    config: TrainConfig, data: Mixture, autoencoder: Stored | None, init: Stored | None
) -> tuple[TrainingTask, GivenWeights]:
    kind, tokenizer, dtype = config.model.family, data.tokenizer, compute_dtype(config.dtype)
    converts = is_conversion(init, autoencoder, kind)
    wanted: Any = config.model
    if init and autoencoder and not converts:
        raise InputError(
            "`init` brings its own autoencoder, if it has one. Leave out `autoencoder`."
        )
    if (converts or not init) and TASKS[kind].needs_autoencoder != (autoencoder is not None):
        raise InputError(
            f"A model of kind {kind} takes no `autoencoder`."
            if autoencoder
            else "This model needs `autoencoder`, or `init`. Train an autoencoder first, with the "
            "preset tiny-autoencoder or autoencoder."
        )
    if autoencoder and not isinstance(autoencoder.config, AutoencoderConfig):
        raise InputError(f"`autoencoder` is a {autoencoder.config.kind} model.")
    if config.model.vocab_size < tokenizer.rows_needed(config.model.block_size):
        raise InputError(
            f"model.vocab_size is {config.model.vocab_size}, and the tokenizer of "
            f"{data.corpora[0].folder} has {tokenizer.vocab_size} entries. Leave the key out."
        )
    data.require_one_batch(config.data.batch_size, config.data.window)

    def build(model: Any, stored: Stored) -> Any:
        arrays = {name: np.asarray(array, np.float32) for name, array in stored.arrays.items()}
        return with_arrays(abstract_model(model, stored.autoencoder, dtype), arrays)

    frozen = autoencoder.config if autoencoder else init and init.autoencoder
    task = TASKS[kind](config.model, frozen, config.data.window, tokenizer.pad, dtype)
    if not init:
        return task, GivenWeights(autoencoder and build(frozen, autoencoder), None)
    source = dataclasses.replace(init.config, backbone=wanted.backbone) if converts else None
    try:
        model = build(source or config.model, init)
    except InputError as error:
        raise InputError(f"The config changes the shape of the model of `init`: {error}") from None
    if autoencoder:
        return task, GivenWeights(build(frozen, autoencoder), model)
    return task, GivenWeights(model.autoencoder if frozen else None, model)


def require_useful_autoencoder(
    config: TrainConfig, data: Mixture, autoencoder: Autoencoder | None
) -> None:
    """Before a run begins, since CALM can write only what its autoencoder decodes."""
    if autoencoder is None:
        return
    needs_codes = isinstance(config.model, CalmConfig) and config.model.head.trains_on_tokens
    if autoencoder.config.per_token and not needs_codes:
        warn(
            "Only the logit head learns well from an autoencoder with per_token. "
            "Give this head one without, such as tiny-paper-autoencoder."
        )
    if not config.min_reconstruction:
        return
    share = _reconstructed_share(config, data, autoencoder)
    if share < config.min_reconstruction:
        raise InputError(
            f"The autoencoder reconstructs {share:.1%} of this data's tokens, and CALM can write "
            "only what it decodes. Train it for longer, or on this data. To go on regardless, "
            f"set min_reconstruction=0 in place of {config.min_reconstruction}."
        )


def _reconstructed_share(config: TrainConfig, data: Mixture, autoencoder: Autoencoder) -> float:
    size = config.model.block_size
    [marked] = training_batches(
        data,
        batch_size=min(config.data.batch_size, _CHECKED_WINDOWS),
        window=min(config.data.window, max(_CHECKED_TOKENS // size, 2) * size),
        packing="documents",
        block_size=size,
        seed=config.seed,
        steps=range(1),
    )
    tokens = unmarked(marked)
    round_trip = jax.jit(lambda model, tokens: model.decode(model.encode(tokens).mean))
    decoded = np.asarray(round_trip(autoencoder, tokens)).reshape(tokens.shape)
    return float(np.mean((decoded == tokens)[tokens != data.tokenizer.pad]))
