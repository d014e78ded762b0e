"""Runs calibration text through a model a layer at a time, quantizing each as it is reached.

The model and the activations stay on the host. The device holds one layer, the moments of its
inputs, and one batch. Each layer sees what the layers before it give once they are quantized.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from calm_jax._util.progress import progress
from calm_jax.compress.moments import Moments, Recorder, squared_output
from calm_jax.errors import InputError
from calm_jax.io.load import place
from calm_jax.io.stored import Stored, plain, with_weights
from calm_jax.layers.backbone import Backbone, Layer
from calm_jax.layers.linear import Embedding
from calm_jax.models import (
    AnyModelConfig,
    Autoencoder,
    AutoencoderConfig,
    BlockTransformer,
    BlockTransformerConfig,
    Calm,
    CalmConfig,
)
from calm_jax.models.autoencoder import Decoder
from calm_jax.models.base import into_blocks
from calm_jax.weights import LowBit


class _Batch(NamedTuple):
    tokens: Array
    x: Array  # what the stage before gave
    key: PRNGKeyArray


class _Stage(NamedTuple):
    prefix: str  # of the names in the module
    part_of: Callable[..., nnx.Module]  # the module, given the model
    run: Callable[..., Array]  # given the module and a `_Batch`


def _without(model: nnx.Module, *names: str) -> nnx.Module:
    model = copy.copy(model)
    for name in names:
        delattr(model, name)
    return model


def _without_layers(model: Calm | BlockTransformer) -> nnx.Module:
    model = copy.copy(model)
    model.backbone = copy.copy(model.backbone)
    delattr(model.backbone, "layers")
    return model


def _states(model: Calm | BlockTransformer, batch: _Batch) -> Array:
    """From what the last layer gave."""
    assert isinstance(model.backbone, Backbone)
    return model.state(model.backbone.norm(batch.x), batch.tokens)


def _embed_tokens(embedding: Embedding, batch: _Batch) -> Array:
    return embedding(batch.tokens)


def _embed_blocks(model: Calm, batch: _Batch) -> Array:
    if model.config.input == "discrete":
        model.autoencoder.encode(batch.tokens)  # only so that the encoder is calibrated too
    return model.embed(batch.tokens)


def _compress_blocks(model: BlockTransformer, batch: _Batch) -> Array:
    return model.compressor(model.embedding(into_blocks(batch.tokens, model.block_size)))


def _apply_layer(layer: Layer, batch: _Batch) -> Array:
    return layer(batch.x)[0]


def _sample(model: Calm, batch: _Batch) -> Array:
    return model.predictor.sample(_states(model, batch), batch.key, 1)[0]


def _decode_tokens(model: BlockTransformer, batch: _Batch) -> Array:
    state = _states(model, batch)
    return model.token_states(state[:, :-1], into_blocks(batch.tokens, model.block_size)[:, 1:])


def _encode(autoencoder: Autoencoder, batch: _Batch) -> Array:
    mean, log_std = autoencoder.encode(batch.tokens)
    return mean + jnp.exp(log_std) * jax.random.normal(batch.key, mean.shape)


def _decode(decoder: Decoder, batch: _Batch) -> Array:
    return decoder(batch.x.astype(jnp.float32))


def _layer(index: int) -> _Stage:
    return _Stage(f"backbone.layers.{index}.", lambda m: m.backbone.layers[index], _apply_layer)


def _stages(config: AnyModelConfig) -> list[_Stage]:
    if isinstance(config, AutoencoderConfig):
        return [_Stage("", lambda m: m, _encode), _Stage("decoder.", lambda m: m.decoder, _decode)]
    layers = [_layer(index) for index in range(config.backbone.layers)]
    if isinstance(config, CalmConfig):
        return [
            _Stage("", lambda m: _without(m, "backbone", "head"), _embed_blocks),
            *layers,
            _Stage("", lambda m: _without(_without_layers(m), "autoencoder"), _sample),
            _Stage("autoencoder.decoder.", lambda m: m.autoencoder.decoder, _decode),
        ]
    if isinstance(config, BlockTransformerConfig):
        return [
            _Stage("", _without_layers, _compress_blocks),
            *layers,
            _Stage("", _without_layers, _decode_tokens),
        ]
    return [_Stage("embedding.", lambda m: m.embedding, _embed_tokens), *layers]


@dataclasses.dataclass(frozen=True)
class Calibrated:
    weight: LowBit
    error: float  # Σ |x(Ŵ − W)|² over the calibration inputs
    output: float  # Σ |xW|²


def calibrate(
    stored: Stored,
    names: Collection[str],
    quantize: Callable[[np.ndarray, Moments], LowBit],
    windows: np.ndarray,
    *,
    batch_size: int,
    seed: int,
) -> dict[str, Calibrated]:
    """Quantizes those of the named matrices that the `windows` of tokens reach."""
    template, arrays = stored.template(jnp.float32), stored.unstacked()
    model = with_weights(template, arrays)
    texts = jax.device_put(np.split(windows, range(batch_size, len(windows), batch_size)))
    keys = jax.random.split(jax.random.key(seed), len(texts))
    batches = [_Batch(text, text, key) for text, key in zip(texts, keys, strict=True)]
    stages = _stages(stored.config)
    recorder = Recorder()
    results: dict[str, Calibrated] = {}
    with progress("Calibrating", len(stages)) as advance:
        for prefix, part_of, run in stages:
            waiting = {name.removeprefix(prefix) for name in names if name not in results}
            module = recorder.tapped(place(part_of(model), jnp.float32), waiting)
            for batch in batches:
                jax.block_until_ready(_run(run, module, batch))
            for name, moments in recorder.collect().items():
                if not np.isfinite(moments.gram).all():
                    raise InputError(f"The inputs of {prefix}{name} overflow. Use `method` rtn.")
                matrix = plain(arrays[prefix + name])
                arrays[prefix + name] = weight = quantize(matrix, moments)
                sums = map(float, _output_sums(matrix, weight, moments.gram))
                results[prefix + name] = Calibrated(weight, *sums)
            model = with_weights(template, arrays)
            module = place(part_of(model), jnp.float32)
            for index, batch in enumerate(batches):
                batches[index] = batch._replace(x=jax.device_get(_run(run, module, batch)))
            advance(1)
    return results


@functools.partial(jax.jit, static_argnums=0)
def _run(run: Callable[..., Array], module: nnx.Module, batch: _Batch) -> Array:
    return run(module, batch)


@jax.jit
def _output_sums(matrix: Array, weight: LowBit, gram: Array) -> tuple[Array, Array]:
    matrix = matrix.astype(jnp.float32)
    return squared_output(weight.materialize() - matrix, gram), squared_output(matrix, gram)
