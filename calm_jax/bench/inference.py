"""Generation and BrierLM, through the programs that the commands run."""

import functools
import time
from typing import Any

import jax
import numpy as np

from calm_jax.bench.models import Subject
from calm_jax.bench.roofline import Work
from calm_jax.bench.timing import seconds_of
from calm_jax.bench.workload import Workload
from calm_jax.cache import EXACT, CacheFormat
from calm_jax.core.trees import resident_bytes
from calm_jax.decode.batch import Attempt
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.errors import InputError
from calm_jax.eval.brier import ORDERS
from calm_jax.eval.language_model import window_sums
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.models import Autoencoder, BlockTransformer, Calm
from calm_jax.models.base import cache_shape, require_whole_blocks, require_window
from calm_jax.plan import flops


def _parts(model: Any, context: int, draws: int) -> tuple[Work, Work]:
    """The least that it takes to read one block after `context` tokens, and to draw one."""
    config = model.config
    if isinstance(model, Calm):
        coder = model.autoencoder
        assert isinstance(coder, Autoencoder)
        reading = flops.calm_reading_flops(config, coder.config, context)
        drawing = flops.calm_drawing_flops(config, coder.config, draws)
        inputs = model.backbone, getattr(model, "compressor", ())
        outputs: Any = model.predictor, coder.decoder, coder.embedding
    elif isinstance(model, BlockTransformer):
        reading, drawing = (
            flops.block_reading_flops(config, context),
            flops.block_drawing_flops(config),
        )
        inputs = model.backbone, model.compressor
        outputs = (model.decoder, getattr(model, "output", model.embedding)) * model.block_size
    else:
        drawing = 2 * config.backbone.width * config.vocab_size
        reading = flops.transformer_flops(config, context) - drawing
        inputs, outputs = model.backbone, getattr(model, "output", model.embedding)
    return Work(reading, resident_bytes(inputs)), Work(drawing, resident_bytes(outputs))


def generation(
    subject: Subject,
    prompts: np.ndarray,
    new_tokens: int,
    sampler: Sampler,
    *,
    kv: CacheFormat = EXACT,
    slots: int | None = None,
) -> Workload:
    """Reads each row of `prompts`, and draws `new_tokens` after it, through any EOS."""
    model, (count, context) = subject.model, prompts.shape
    size, slots = model.block_size, slots or count
    sampler.check(model)
    require_whole_blocks(context, size, "A prompt")
    require_whole_blocks(new_tokens, size, "A continuation")
    if context + new_tokens > model.context:
        raise InputError(
            f"{subject.name} holds {model.context} tokens, not {context + new_tokens}."
        )
    keys = np.arange(2 * count, dtype=np.uint32).reshape(count, 2)
    requests = [Request(tuple(row), key) for row, key in zip(prompts.tolist(), keys, strict=True)]
    steps, rules = new_tokens // size, LoopRules(sampler, ())
    schedule = functools.partial(
        Scheduler, model, requests, rules, new_blocks=steps, slots=slots, kv=kv
    )
    start = time.perf_counter()
    facts: dict[str, Any] = {
        "model": subject.name,
        "batch_size": slots,
        "context": context,
        "temperature": sampler.temperature,
        "by_token": sampler.by_token,
        "new_tokens": new_tokens,
        "cache_bytes": schedule().batch.cache_bytes,
    }
    compile_seconds, distinct = time.perf_counter() - start, len({r.tokens for r in requests})
    splits: list[tuple[float, float]] = []

    def run() -> float:
        scheduler, fallbacks = schedule(), []

        def note(attempt: Attempt, has_ended: bool) -> bool:
            fallbacks.extend(attempt.parts[-1].fell_back)
            return False

        seconds = seconds_of(scheduler.run, note)
        splits.append((scheduler.batch.prompt_seconds, seconds - scheduler.batch.prompt_seconds))
        reading, decoding = np.median(splits[1:] or splits, 0).tolist()  # the first only warms
        facts["seconds_per_prompt"] = reading / distinct
        facts["seconds_per_token"] = decoding / (new_tokens * count / slots)
        facts["fallback_rate"] = float(np.mean(fallbacks))
        return seconds

    prompt, _ = _parts(model, context // 2, 1)
    read, draw = _parts(model, context + new_tokens // 2, sampler.draws_at_once(model))
    positions = (context * distinct / count + new_tokens / 2) * slots / size
    cached, rounds = cache_shape(model, kv).page_bytes * positions / PAGE, count // slots
    costs = [
        Work(prompt.flops * context / size, prompt.bytes, distinct),
        Work(read.flops * slots, read.bytes + cached, rounds * (steps - 1)),
        Work(draw.flops * slots, draw.bytes, rounds * steps),
    ]
    return Workload(run, count * new_tokens, costs, compile_seconds, facts)


def evaluation(subject: Subject, windows: np.ndarray, samples: int) -> Workload:
    """Brier-1 to -4 after every block of each window but its last four tokens."""
    model, (batch, length) = subject.model, windows.shape
    window = length - ORDERS
    require_window(window, model.block_size, model.context)
    arguments = model, jax.random.key(0), windows, np.arange(batch)
    options: dict[str, Any] = {"samples": samples, "sampler": Sampler(), "pad": -1, "kv": EXACT}
    start = time.perf_counter()
    compiled = window_sums.lower(*arguments, **options).compile()
    compile_seconds = time.perf_counter() - start
    read, draw = _parts(model, window // 2, samples)
    depth = -(-ORDERS // model.block_size)
    # CALM's cost counts its samples, and a token model's samples share their first logits.
    first = samples if model.block_size > 1 else 1
    drawing = draw.flops * (depth if isinstance(model, Calm) else first + samples * (depth - 1))
    each = read.flops * (1 + samples * (depth - 1)) + drawing
    cost = Work(each * batch * window / model.block_size, read.bytes + draw.bytes)
    facts = {"model": subject.name, "batch_size": batch, "window": window, "samples": samples}
    run = functools.partial(seconds_of, compiled, *arguments)
    return Workload(run, batch * window, [cost], compile_seconds, facts)
