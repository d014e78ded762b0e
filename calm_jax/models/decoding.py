"""What is done once to a model that will only generate."""

import copy

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from calm_jax.core.trees import Tree
from calm_jax.layers.linear import laid_out_for_decoding, packed_as_bfloat16
from calm_jax.models.autoencoder import Autoencoder
from calm_jax.models.base import LanguageModel
from calm_jax.models.calm import Calm
from calm_jax.weights import Dense


def ready_for_decoding(model: Tree, param_dtype: DTypeLike | None = None) -> Tree:
    """The same model, with its matrices laid out and its head prepared."""
    if isinstance(model, Calm) and hasattr(model.head, "for_decoding"):
        head = model.head.for_decoding(model.dtype)
        model = copy.copy(model)
        model.head = head
    if param_dtype and jnp.dtype(param_dtype) == jnp.bfloat16 and jax.default_backend() == "cpu":
        return packed_as_bfloat16(model)
    return laid_out_for_decoding(model)


def without_padding_rows(model: LanguageModel, known_tokens: int) -> LanguageModel:
    """A CALM model whose latents decode only to the `known_tokens`. Samplers mask the logits."""
    if not isinstance(model, Calm) or model.config.vocab_size <= known_tokens:
        return model
    autoencoder = copy.copy(model.autoencoder)
    if not isinstance(autoencoder, Autoencoder):
        return model
    rows = autoencoder.embedding.weight.take(jnp.arange(known_tokens))
    autoencoder.embedding = copy.copy(autoencoder.embedding)
    autoencoder.embedding.weight = Dense(rows)
    model = copy.copy(model)
    model.autoencoder = autoencoder
    return model
