"""Decoding a whole token model of a known shape, with random weights in each format."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from calm_jax._util.progress import progress
from calm_jax._util.results import result
from calm_jax._util.types import JsonObject
from calm_jax.bench.inference import GenerationJob, GenerationRow
from calm_jax.bench.models import Generative, Subject
from calm_jax.bench.roofline import bandwidth
from calm_jax.bench.workload import Timings, measure, timings
from calm_jax.cache import CacheFormat
from calm_jax.compress.rounding import LowBitFormat
from calm_jax.core.trees import named_arrays, resident_bytes
from calm_jax.core.types import compute_dtype
from calm_jax.decode.sampler import Sampler
from calm_jax.io.load import place
from calm_jax.io.naming import is_linear
from calm_jax.io.stored import Stored, with_weights
from calm_jax.layers.config import BackboneConfig
from calm_jax.layers.linear import INIT_STD
from calm_jax.models import Transformer, TransformerConfig
from calm_jax.models.decoding import ready_for_decoding
from calm_jax.weights import Lossless, LowBit
from calm_jax.weights.dfloat11 import Stream

QWEN_1_5B = TransformerConfig(
    vocab_size=151_936,
    tied=True,
    backbone=BackboneConfig(
        layers=28, width=1536, feed_forward=8960, heads=12, kv_heads=2, qkv_bias=True
    ),
)
LLAMA_8B = TransformerConfig(
    vocab_size=128_256,
    backbone=BackboneConfig(layers=32, width=4096, feed_forward=14_336, heads=32, kv_heads=8),
)

_DRAWN = 2**20 + 7  # random numbers, which a larger matrix repeats
_REPEATS = 3


class Formats(NamedTuple):
    weights: str = "bfloat16"
    kv: str = "exact"


@result
class DecodingRow(GenerationRow):
    """Its speed leaves out the time to read the prompt."""

    weights: str
    kv: str
    resident_bytes: int
    bytes_per_step: float
    bandwidth_share: float


@result
class DecodingTimings(Timings[DecodingRow]):
    config: JsonObject


def bench_decoding(
    config: TransformerConfig,
    formats: Sequence[Formats],
    *,
    attempts: Sequence[int],
    context: int,
    new_tokens: int,
) -> DecodingTimings:
    """Attempts at one prompt, without the time to read it. A speed-up is over the first formats.

    The device holds one model at a time.
    """
    rows = []
    with progress("Timing", len(formats)) as advance:
        for one in formats:
            rows += _timed(config, one, attempts, context, new_tokens)
            jax.clear_caches()
            advance(1)
    first = {row.batch_size: row.seconds_per_token for row in reversed(rows)}
    rows = [
        dataclasses.replace(row, speedup=first[row.batch_size] / row.seconds_per_token)
        for row in rows
    ]
    return DecodingTimings(**timings(rows, compute_dtype(), _REPEATS), config=config.to_dict())


def _timed(
    config: TransformerConfig,
    formats: Formats,
    attempts: Sequence[int],
    context: int,
    new_tokens: int,
) -> list[DecodingRow]:
    subject = Subject(formats.weights, random_model(config, formats.weights), None)
    prompt, kv = subject.tokens(1, context, None, 0), CacheFormat.parse(formats.kv)
    rows = []
    for count in attempts:
        work = GenerationJob(subject, prompt.repeat(count, 0), new_tokens, Sampler(), kv=kv)
        [row] = measure([work], compute_dtype(), _REPEATS)
        _, *steps = work.costs
        read = sum(cost.bytes * cost.times for cost in steps) / new_tokens
        rows.append(
            DecodingRow(
                **dataclasses.replace(row, tokens_per_second=count / row.seconds_per_token),
                weights=formats.weights,
                kv=formats.kv,
                resident_bytes=resident_bytes(subject.model),
                bytes_per_step=read,
                bandwidth_share=read / row.seconds_per_token / bandwidth(),
            )
        )
    return rows


def random_model(config: TransformerConfig, weights: str) -> Generative:
    """On the device, as `load` would give it after `calm compress`."""
    template = Stored(config, None, {}).template(compute_dtype())
    assert isinstance(template, Transformer)
    # Matrices of one shape are coded once, and each is then its own copy on the device.
    matrix = functools.cache(functools.partial(_random_matrix, weights))
    arrays = {}
    for name, like in named_arrays(template).items():
        if is_linear(name):
            arrays[name] = matrix(like.shape)
        elif name.endswith("weight"):  # a table of tokens
            arrays[name] = matrix(like.shape[::-1]).T
        else:
            arrays[name] = np.full(like.shape, name.endswith("scale"), np.float32)
    return place(ready_for_decoding(with_weights(template, arrays), "bfloat16"), jnp.bfloat16)


def _random_matrix(weights: str, shape: tuple[int, int]) -> PyTree:
    rng = np.random.default_rng(shape)
    if weights.endswith(" bits"):
        bits = int(weights.removesuffix(" bits"))
        group_size = LowBitFormat(bits).group_size
        integers = np.resize(rng.integers(2**bits, size=_DRAWN, dtype=np.uint8), shape)
        groups = -(-shape[0] // group_size), shape[1]
        scales = np.full(groups, 3 * INIT_STD / 2**bits, np.float16)
        zeros = np.full(groups, 2 ** (bits - 1), np.uint8)
        return LowBit.from_integers(integers, scales, zeros, bits=bits, group_size=group_size)
    dense = np.resize(rng.normal(0, INIT_STD, _DRAWN).astype(jnp.bfloat16), shape)
    if weights == "dfloat11":
        return Stream.encode([dense.T]).split([dense.T.shape])[0].T
    return Lossless.encode(dense) if weights == "lossless" else dense
