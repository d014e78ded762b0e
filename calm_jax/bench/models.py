"""The models that a benchmark times: stored ones, or a config's with random weights."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PyTree

from calm_jax._util.paths import as_path, is_file
from calm_jax._util.progress import warn
from calm_jax.core.trees import name_of
from calm_jax.core.types import compute_dtype
from calm_jax.errors import InputError
from calm_jax.io.load import load, place
from calm_jax.io.stored import Stored
from calm_jax.layers.linear import INIT_STD
from calm_jax.models import BaseAutoencoder, BlockTransformer, Calm, Model, Transformer
from calm_jax.models.decoding import ready_for_decoding
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.config import load_config, presets
from calm_jax.train.plan import assumed_autoencoder

Generative = BlockTransformer | Calm | Transformer


class Subject(NamedTuple):
    name: str
    model: Generative
    tokenizer: Tokenizer | None

    def tokens(self, rows: int, length: int, text: str | None, seed: int) -> np.ndarray:
        """Rows that start at different places in `text`, over and over, or else are random."""
        if text is not None and self.tokenizer is None:
            warn(f"{self.name} has no tokenizer, so it reads random tokens and not `prompt`.")
        if text is None or self.tokenizer is None:
            rng = np.random.default_rng(seed)
            return rng.integers(self.model.config.vocab_size, size=(rows, length), dtype=np.int32)
        ids = np.array(self.tokenizer.encode(text) or [self.tokenizer.eos], np.int32)
        starts = np.arange(rows)[:, None] * max(len(ids) // rows, 1)
        return ids.take(starts + np.arange(length), mode="wrap")


def random_weights(template: PyTree, seed: int) -> PyTree:
    """On the host. No matrix is zero, as a fresh head's last one is, so that draws differ."""
    rng = np.random.default_rng(seed)

    def fill(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> np.ndarray:
        if name_of(path).endswith("weight"):
            return (rng.random(like.shape, np.float32) - 0.5) * (12**0.5 * INIT_STD)
        if name_of(path).endswith("codes"):
            return rng.standard_normal(like.shape, np.float32)
        return np.full(like.shape, name_of(path).endswith("scale"), np.float32)

    return jax.tree.map_with_path(fill, template)


def generative(name: str, model: Model) -> Generative:
    if isinstance(model, BaseAutoencoder):
        raise InputError(f"{name} is an autoencoder, which continues nothing.")
    return model


def open_subjects(
    names: Sequence[str],
    dtype: DTypeLike | None,
    seed: int,
    *,
    for_decoding: bool,
    param_dtype: DTypeLike | None = None,
) -> list[Subject]:
    subjects, precision = [], compute_dtype(dtype)
    for name in names:
        if name in presets() or is_file(as_path(name)):
            config = load_config(name).model
            template = Stored(config, assumed_autoencoder(config, name), {}).template(precision)
            model = random_weights(template, seed)
            model = ready_for_decoding(model, param_dtype) if for_decoding else model
            model, tokenizer = place(model, param_dtype or precision), None
        else:
            loaded = load(name, dtype=dtype, param_dtype=param_dtype, for_decoding=for_decoding)
            model, tokenizer = loaded.model, loaded.tokenizer
        subjects.append(Subject(name, generative(name, model), tokenizer))
    return subjects
