"""Generation and BrierLM, through the programs that the commands run."""

import functools
import time

import jax
import numpy as np
from jaxtyping import PyTree

from calm_jax._store.plots import check_plot
from calm_jax._util.paths import as_path, several
from calm_jax._util.progress import progress, warn
from calm_jax._util.results import result
from calm_jax.bench.models import Generative, Subject, open_subjects
from calm_jax.bench.plot import plot_generation
from calm_jax.bench.roofline import Work
from calm_jax.bench.workload import Speed, Timings, Workload, measure, timings
from calm_jax.cache import EXACT, CacheFormat
from calm_jax.core.trees import resident_bytes
from calm_jax.core.types import compute_dtype, exact_products
from calm_jax.decode.batch import Attempt
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.decode.signals import Observer
from calm_jax.errors import InputError
from calm_jax.eval.brier import ORDERS
from calm_jax.eval.language_model import window_sums
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.kernels.timing import seconds_of
from calm_jax.models import Autoencoder, BlockTransformer, Calm
from calm_jax.models.base import cache_shape, require_whole_blocks, require_window
from calm_jax.plan import flops
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import EvaluationBench, GenerationBench


@result
class GenerationRow(Speed):
    model: str
    batch_size: int
    context: int
    temperature: float
    by_token: bool
    new_tokens: int
    cache_bytes: int
    seconds_per_prompt: float
    seconds_per_token: float
    fallback_rate: float


@result
class EvaluationRow(Speed):
    model: str
    batch_size: int
    window: int
    samples: int


@called_with(GenerationBench)
def bench_generation(settings: GenerationBench) -> Timings[GenerationRow]:
    """The first value of each list stays while the others vary."""
    points = _points(settings)
    if settings.plot:
        check_plot(as_path(settings.plot), settings.overwrite)
    dtype, kv = compute_dtype(settings.dtype), CacheFormat.parse(settings.kv)
    subjects = open_subjects(
        several(settings.models),
        settings.dtype,
        settings.seed,
        for_decoding=True,
        param_dtype=settings.weight_dtype,
    )

    def workload(subject: Subject, batch: int, context: int, temperature: float) -> GenerationJob:
        sampler = Sampler(
            temperature=temperature, candidates=settings.candidates, by_token=settings.by_token
        )
        prompts = subject.tokens(batch, context, settings.prompt, settings.seed)
        if settings.attempts:
            prompts = prompts[:1].repeat(batch, 0)
        return GenerationJob(subject, prompts, settings.max_new_tokens, sampler, kv)

    rows = []
    with progress("Timing", len(points)) as advance:
        for point in points:
            rows += measure([workload(one, *point) for one in subjects], dtype, settings.repeats)
            advance(1)
    if settings.plot:
        try:
            plot_generation(rows, as_path(settings.plot))
        except OSError as error:  # which must not lose the figures
            warn(f"The plot was not written: {error}")
    return timings(rows, dtype, settings.repeats)


def _points(settings: GenerationBench) -> list[tuple[int, int, float]]:
    """Each is a batch size, a context and a temperature."""
    batches = several(settings.batch_size) or [1]
    contexts = several(settings.context) or [128]
    temperatures = several(settings.temperature) or [1.0]
    if not min(batches + contexts):
        raise InputError("`batch_size` and `context` start at 1.")
    points = [(batch, contexts[0], temperatures[0]) for batch in batches]
    points += [(batches[0], context, temperatures[0]) for context in contexts]
    points += [(batches[0], contexts[0], temperature) for temperature in temperatures]
    return list(dict.fromkeys(points))


@called_with(EvaluationBench)
def bench_evaluation(settings: EvaluationBench) -> Timings[EvaluationRow]:
    dtype, seed = compute_dtype(settings.dtype), settings.seed
    shape = settings.batch_size, settings.window + ORDERS
    with exact_products(dtype):
        subjects = open_subjects(several(settings.models), settings.dtype, seed, for_decoding=False)
        jobs = [
            EvaluationJob(subject, subject.tokens(*shape, settings.prompt, seed), settings.samples)
            for subject in subjects
        ]
        return timings(measure(jobs, dtype, settings.repeats), dtype, settings.repeats)


def _parts(model: Generative, context: int, draws: int) -> tuple[Work, Work]:
    """The least that it takes to read one block after `context` tokens, and to draw one."""
    inputs: PyTree
    outputs: PyTree
    if isinstance(model, Calm):
        coder = model.autoencoder
        assert isinstance(coder, Autoencoder)
        reading = flops.calm_reading_flops(model.config, coder.config, context)
        drawing = flops.calm_drawing_flops(model.config, coder.config, draws)
        inputs = model.backbone, getattr(model, "compressor", ())
        outputs = model.predictor, coder.decoder, coder.embedding
    elif isinstance(model, BlockTransformer):
        reading = flops.block_reading_flops(model.config, context)
        drawing = flops.block_drawing_flops(model.config)
        inputs = model.backbone, model.compressor
        outputs = (model.decoder, getattr(model, "output", model.embedding)) * model.block_size
    else:
        drawing = 2 * model.config.backbone.width * model.config.vocab_size
        reading = flops.transformer_flops(model.config, context) - drawing
        inputs, outputs = model.backbone, getattr(model, "output", model.embedding)
    return Work(reading, resident_bytes(inputs)), Work(drawing, resident_bytes(outputs))


class GenerationJob(Workload[GenerationRow]):
    """Reads each row of `prompts`, and draws `new_tokens` after it, through any EOS."""

    def __init__(
        self,
        subject: Subject,
        prompts: np.ndarray,
        new_tokens: int,
        sampler: Sampler,
        kv: CacheFormat = EXACT,
    ) -> None:
        self.subject, self.new_tokens, self.sampler = subject, new_tokens, sampler
        self.count, self.context = prompts.shape
        self.distinct = len(np.unique(prompts, axis=0))
        self.tokens = self.count * new_tokens
        self._check()
        keys = np.arange(2 * self.count, dtype=np.uint32).reshape(self.count, 2)
        self._schedule = functools.partial(
            Scheduler,
            subject.model,
            [Request(tuple(row), key) for row, key in zip(prompts.tolist(), keys, strict=True)],
            LoopRules(Observer(sampler), ()),
            new_blocks=new_tokens // subject.model.block_size,
            slots=self.count,
            kv=kv,
        )
        start = time.perf_counter()
        self.cache_bytes = self._schedule().batch.cache_bytes
        self.compile_seconds = time.perf_counter() - start
        self.costs = self._least_costs(kv)
        self.splits: list[tuple[float, float]] = []  # each run's seconds to read, and to decode
        self._fallbacks: list[bool] = []

    def _check(self) -> None:
        name, model, _ = self.subject
        self.sampler.check(model)
        require_whole_blocks(self.context, model.block_size, "A prompt")
        require_whole_blocks(self.new_tokens, model.block_size, "A continuation")
        length = self.context + self.new_tokens
        if length > model.context:
            raise InputError(f"{name} holds {model.context} tokens, not {length}.")

    def _least_costs(self, kv: CacheFormat) -> list[Work]:
        model, count, context, new = self.subject.model, self.count, self.context, self.new_tokens
        prompt, _ = _parts(model, context // 2, 1)
        read, draw = _parts(model, context + new // 2, self.sampler.draws_at_once(model))
        positions = (context * self.distinct + count * new / 2) / model.block_size
        cached = cache_shape(model, kv).page_bytes * positions / PAGE
        steps = new // model.block_size
        return [
            Work(prompt.flops * context / model.block_size, prompt.bytes, self.distinct),
            Work(read.flops * count, read.bytes + cached, steps - 1),
            Work(draw.flops * count, draw.bytes, steps),
        ]

    def run(self) -> float:
        def note(attempt: Attempt, has_ended: bool) -> bool:
            self._fallbacks.extend(attempt.parts[-1].fell_back)
            return False

        self._fallbacks.clear()
        scheduler = self._schedule()
        seconds = seconds_of(scheduler.run, note)
        reading = scheduler.batch.prompt_seconds
        self.splits.append((reading, seconds - reading))
        return seconds

    def row(self, speed: Speed) -> GenerationRow:
        reading, decoding = np.median(self.splits[1:], 0).tolist()  # the first run only warms
        return GenerationRow(
            **speed,
            model=self.subject.name,
            batch_size=self.count,
            context=self.context,
            temperature=self.sampler.temperature,
            by_token=self.sampler.by_token,
            new_tokens=self.new_tokens,
            cache_bytes=self.cache_bytes,
            seconds_per_prompt=reading / self.distinct,
            seconds_per_token=decoding / self.new_tokens,
            fallback_rate=float(np.mean(self._fallbacks)),
        )


class EvaluationJob(Workload[EvaluationRow]):
    """Brier-1 to -4 after every block of each window but its last four tokens."""

    def __init__(self, subject: Subject, windows: np.ndarray, samples: int) -> None:
        self.name, model, _ = subject
        self.batch, self.window, self.samples = len(windows), windows.shape[1] - ORDERS, samples
        require_window(self.window, model.block_size, model.context)
        self._arguments = model, jax.random.key(0), windows, np.arange(self.batch)
        start = time.perf_counter()
        self._compiled = window_sums.lower(
            *self._arguments, samples=samples, sampler=Sampler(), pad=-1, kv=EXACT
        ).compile()
        self.compile_seconds = time.perf_counter() - start
        self.tokens = self.batch * self.window
        read, draw = _parts(model, self.window // 2, samples)
        depth = -(-ORDERS // model.block_size)
        # CALM's cost counts its samples, and a token model's samples share their first logits.
        first = samples if model.block_size > 1 else 1
        draws = depth if isinstance(model, Calm) else first + samples * (depth - 1)
        each = read.flops * (1 + samples * (depth - 1)) + draw.flops * draws
        self.costs = [Work(each * self.tokens / model.block_size, read.bytes + draw.bytes)]

    def run(self) -> float:
        return seconds_of(self._compiled, *self._arguments)

    def row(self, speed: Speed) -> EvaluationRow:
        return EvaluationRow(
            **speed,
            model=self.name,
            batch_size=self.batch,
            window=self.window,
            samples=self.samples,
        )
