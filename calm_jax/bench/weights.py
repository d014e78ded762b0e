"""The generation loop with the weights in several forms: its speed and its memory."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from calm_jax._util.paths import several
from calm_jax._util.progress import progress
from calm_jax._util.results import Result, result
from calm_jax.bench.models import generative
from calm_jax.cache import CacheFormat
from calm_jax.cache.allocator import pages_for
from calm_jax.cache.size import CacheCapacity
from calm_jax.core.trees import Flat, resident_bytes
from calm_jax.core.types import compute_dtype
from calm_jax.decode import loop
from calm_jax.decode.batch import compiler_options
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.kernels.timing import CompiledTimes, compare
from calm_jax.models import LanguageModel
from calm_jax.models.base import cache_shape
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import WeightsBench

PROMPT = 32  # positions that each sequence's cache holds at the start


@result
class WeightsRow(CompiledTimes):
    model: str
    batch_size: int
    resident_bytes: int
    tokens_per_second: float
    speedup: float  # over the first model


@result
class WeightsTimings(Result):
    device: str
    dtype: str
    steps: int
    repeats: int
    rows: list[WeightsRow]


@called_with(WeightsBench)
def bench_weights(settings: WeightsBench) -> WeightsTimings:
    """Times `steps` turns of drawing a block and reading it."""
    batch_sizes = several(settings.batch_size) or [1, 16]
    if not min(batch_sizes):
        raise InputError("`batch_size` starts at 1.")
    if not 1 <= settings.steps < loop.MAX_STEPS:
        raise InputError(f"`steps` goes from 1 to {loop.MAX_STEPS - 1}.")
    models = _models(settings)
    rows = []
    with progress("Timing", len(batch_sizes)) as advance:
        for batch in batch_sizes:
            rows += _at_batch(models, batch, settings.steps, settings.repeats)
            advance(1)
    return WeightsTimings(
        device=jax.devices()[0].device_kind,
        dtype=compute_dtype(settings.dtype).name,
        steps=settings.steps,
        repeats=settings.repeats,
        rows=rows,
    )


def _models(settings: WeightsBench) -> dict[str, LanguageModel]:
    open_model = functools.partial(
        load, dtype=settings.dtype, param_dtype=settings.weight_dtype, for_decoding=True
    )
    names = several(settings.models)
    loaded = {str(name): open_model(name) for name in names}
    if settings.bfloat16:
        loaded[f"{names[0]}, bfloat16"] = open_model(names[0], param_dtype="bfloat16")
    if settings.offload:
        loaded[f"{names[0]}, offloaded"] = open_model(names[0], offload=True)
    return {name: generative(name, one.model) for name, one in loaded.items()}


def _at_batch(
    models: Mapping[str, LanguageModel], batch: int, steps: int, repeats: int
) -> list[WeightsRow]:
    width = pages_for(PROMPT + loop.MAX_STEPS)
    room, each = CacheCapacity(batch, batch * width, width), np.ones(batch, np.int32)
    table = np.arange(room.pages, dtype=np.int32).reshape(batch, width)
    keys = np.arange(2 * batch, dtype=np.uint32).reshape(batch, 2)
    # One more is left than is drawn, since a sequence's last block is never read.
    arrays: PyTree = [table, PROMPT * each, 0 * each, (steps + 1) * each, keys]
    slots = loop.Slots(*arrays)
    inputs = {}
    for name, model in models.items():
        shape = cache_shape(model, CacheFormat.parse("exact"))
        inputs[name] = Flat.of(model), loop.empty_state(model, shape=shape, room=room)

    def run(name: str, inputs: PyTree, slots: loop.Slots, steps: int) -> PyTree:
        model, state = inputs[name]
        return loop.decode(
            model.whole(), state, slots, steps, False, rules=loop.LoopRules(Sampler(), ())
        )

    programs = {name: functools.partial(run, name) for name in models}
    options = compiler_options(next(iter(models.values())))
    timed = compare(programs, (inputs, slots, steps), repeats, options)
    speeds = {n: batch * steps * m.block_size / timed[n].seconds for n, m in models.items()}
    return [
        WeightsRow(
            **timed[name],
            model=name,
            batch_size=batch,
            resident_bytes=resident_bytes(model),
            tokens_per_second=speeds[name],
            speedup=speeds[name] / next(iter(speeds.values())),
        )
        for name, model in models.items()
    ]
