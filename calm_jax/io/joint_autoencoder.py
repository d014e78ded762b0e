"""An autoencoder that codes each token alone, written as one of the original's shape."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from calm_jax.errors import InputError
from calm_jax.io.stored import FROZEN, Stored, array_shapes, plain
from calm_jax.models import Autoencoder, AutoencoderConfig


def as_joint(stored: Stored) -> Stored:
    """The same posteriors and logits, from matrices that read the whole block.

    A token's new embedding holds its posterior, a number that makes all of those equally long so
    that the encoder's norm is a constant, and the old embedding for the logits.
    """
    model = stored.model("float32")
    assert isinstance(model, Autoencoder)
    config = model.config
    old = {name: plain(array, np.float32) for name, array in stored.arrays.items()}
    if config.decoder_layers:
        raise InputError("The original's code can run per_token only with decoder_layers=0.")
    size, code = config.block_size, config.coder.latent_size
    tokens = jnp.arange(config.vocab_size)[:, None]
    moments = np.concatenate(model.encoder(model.embedding(tokens)), -1)
    squares, slot = np.square(moments).sum(-1, keepdims=True), 2 * code + 1
    width, table = max(size * slot, slot + config.width), slice(slot, slot + config.width)
    config = dataclasses.replace(config, per_token=False, width=width, encoder_layers=0)
    new = {name: np.zeros(x.shape, np.float32) for name, x in array_shapes(config, None).items()}

    rows = moments, np.sqrt(squares.max() - squares), old["embedding.weight"]
    new["embedding.weight"][:, : table.stop] = np.concatenate(rows, -1)
    new["encoder.squeeze.weight"][:, : size * slot] = np.kron(np.eye(size), np.eye(width, slot))
    new["encoder.norm.scale"][:] = np.sqrt(size * squares.max() / width + config.norm_eps)
    picks = [np.kron(np.eye(size), np.eye(slot, code, -start)) for start in (0, code)]
    new["encoder.to_latent.weight"][: size * slot] = np.concatenate(picks, -1)

    expand, part, bias = old["decoder.expand.weight"], np.zeros((code, width)), np.zeros(width)
    # Stretched, so that its mean square over the new width is the old one.
    stretch = np.sqrt(width / model.config.width)
    part[:, table] = old["decoder.from_latent.weight"] @ expand
    bias[table] = old["decoder.from_latent.bias"] @ expand + old["decoder.expand.bias"]
    new["decoder.from_latent.weight"][:] = np.eye(size * code, width)
    new["decoder.expand.weight"][: size * code] = stretch * np.kron(np.eye(size), part)
    new["decoder.expand.bias"][:] = stretch * np.tile(bias, size)
    new["decoder.norm.scale"][table] = old["decoder.norm.scale"] / stretch
    return Stored(config, None, new)


def with_joint_autoencoder(stored: Stored) -> Stored:
    """The same for the one inside a CALM model."""
    joint = as_joint(stored.frozen())
    assert isinstance(joint.config, AutoencoderConfig)
    arrays = {name: x for name, x in stored.arrays.items() if not name.startswith(FROZEN)}
    arrays |= {FROZEN + name: x for name, x in joint.arrays.items()}
    return stored._replace(autoencoder=joint.config, arrays=arrays)
