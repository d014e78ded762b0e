"""Repeated attempts at a task's questions from our own engine, with their signals and costs."""

import dataclasses
import math
import time

import numpy as np

from calm_jax.answers.banks.verifier import Verifier, verified
from calm_jax.answers.banks.writer import attempt_row
from calm_jax.answers.tasks.task import Task
from calm_jax.cache import CacheFormat
from calm_jax.decode import loop
from calm_jax.decode.batch import Attempt
from calm_jax.decode.prompts import EncodedPrompt, Ending, Prompts, continuing
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.decode.signals import ALL_SIGNALS, Observer
from calm_jax.decode.transcript import Output
from calm_jax.models import LanguageModel, Model
from calm_jax.sample.bank import FALLBACK_SHARE, MAX_ATTEMPTS, DrawingCost, Store, Wanted
from calm_jax.sample.confidence import WINDOW, window_signals
from calm_jax.text.chat import Chat
from calm_jax.text.columns import Row
from calm_jax.text.thinking import THINKING_TOKENS, opened_by
from calm_jax.text.tokenizer import Tokenizer

_BLOCKS_PER_UPDATE = 8  # between looks for a stop string that spans tokens
_SHORT = 256  # tokens, beyond which such a look costs more than it saves


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    """All that decides an attempt, besides the model and the task."""

    sampler: Sampler = dataclasses.field(default=Sampler())
    kv: CacheFormat = dataclasses.field(default=CacheFormat())
    max_new_tokens: int | None = None  # by default what the task and the model need
    chat: Chat | None = None
    thinking_budget: int | None = None
    truncate: bool = False
    agreement_draws: int = 8
    seed: int = 0

    def prompts(
        self, model: LanguageModel | Model, tokenizer: Tokenizer, task: Task, thinks: bool = False
    ) -> Prompts:
        """`thinks` says that the model has been seen to think, although this is no chat."""
        model = continuing(model)
        chat = self.chat or (Chat() if task.for_chat else None)  # as for a task of conversations
        if chat:
            encoded = [tokenizer.encode_chat(task.messages(q), chat) for q in task.questions]
            thinks = bool(tokenizer.thinking_mark) if chat.thinking is None else chat.thinking
        else:
            encoded = [tokenizer.encode(task.prompt(q)) for q in task.questions]
        thinks = thinks or bool(opened_by(task.prompt(task.questions[0])))

        limit = THINKING_TOKENS if thinks else task.max_new_tokens
        if thinks or task.for_chat or task.asks_for_form:  # a generous limit, which may not fit
            room = model.context - max(map(len, encoded)) - model.block_size + 1
            limit = min(limit, max(room, model.context // 8))
        ending = Ending(
            self.max_new_tokens or limit,
            task.stop,
            stops_early=not (chat or thinks or tokenizer.thinking_mark),
            may_think=True,
            thinking_budget=self.thinking_budget,
        )
        observer = Observer(self.sampler, self.agreement_draws, ALL_SIGNALS)
        return Prompts(model, tokenizer, encoded, observer, ending, self.truncate)

    def fallback_column(self, output: Output, model: LanguageModel) -> dict[str, float]:
        """Empty for a sampler whose every block has the temperature that was asked for."""
        if not self.sampler.draws_candidates(model):
            return {}
        return {FALLBACK_SHARE: output.fallbacks / blocks_in(output.tokens, model)}

    def key(self, prompt: EncodedPrompt, attempt: int) -> np.ndarray:
        """Questions with one text get different keys, which do not depend on their attempts."""
        return prompt.key(self.seed, prompt.repeat * MAX_ATTEMPTS + attempt)


def draw_attempts(
    prompts: Prompts,
    task: Task,
    decoding: Decoding,
    attempts: int,
    store: Store,
    *,
    system: str,
    wanted: Wanted = lambda question, attempt: True,
    verifier: Verifier | None = None,
    batch_size: int = 16,
    kv_budget: int | None = None,
) -> DrawingCost:
    """Makes `attempts` attempts at each question in turn, and stores each as it ends.

    The programs are compiled for all of them, so that leaving out those that are not `wanted`
    changes no bit of the others.
    """
    began = time.perf_counter()
    places = [(question, number) for question in task.questions for number in range(attempts)]
    unwanted = {index for index, place in enumerate(places) if not wanted(*place)}
    if len(unwanted) == len(places):
        return DrawingCost()

    def prompt_of(attempt: Attempt) -> EncodedPrompt:
        return prompts.encoded[attempt.index // attempts]

    def row_of(attempt: Attempt, output: Output) -> Row:
        question, number = places[attempt.index]
        measures = measured(output, attempt)
        row = attempt_row(system, task, question, number, seed=decoding.seed, **measures)
        row |= {"draws": output.draws, "fallbacks": output.fallbacks}
        row |= decoding.fallback_column(output, prompts.model)
        return row | verified(verifier, row) if verifier else row

    lengths = []

    def update(attempt: Attempt, has_ended: bool) -> bool:
        if not (has_ended or prompts.may_have_stopped(attempt)):
            return False
        output = prompts.read(prompt_of(attempt), attempt)
        if not has_ended and output.stop_reason == "length":
            return False
        lengths.append(len(output.tokens))
        store(row_of(attempt, output))
        return True

    scheduler = Scheduler(
        prompts.model,
        [Request(p.blocks, decoding.key(p, n)) for p in prompts for n in range(attempts)],
        prompts.rules,
        new_blocks=prompts.new_blocks,
        slots=batch_size,
        kv=decoding.kv,
        budget=kv_budget,
        interruption=prompts.interruption(prompt_of),
    )
    scheduler.cancel(unwanted)
    start = time.perf_counter()
    is_short = prompts.max_new_tokens <= _SHORT
    scheduler.run(update, _BLOCKS_PER_UPDATE if is_short else loop.MAX_STEPS)
    return DrawingCost(
        attempts=len(lengths),
        tokens=sum(lengths),
        seconds=time.perf_counter() - start,
        device_seconds=scheduler.batch.seconds,
        setup_seconds=start - began,
        cache_bytes=scheduler.batch.cache_bytes,
        restarts=scheduler.restarts,
    )


def blocks_in(tokens: list[int], model: LanguageModel) -> int:
    return max(math.ceil(len(tokens) / model.block_size), 1)


def measured(output: Output, attempt: Attempt, window: int = WINDOW) -> Row:
    """The signals are over the attempt's tokens, which may end inside a block."""
    count, confidences = len(output.tokens), attempt.confidences
    by_token = attempt.draws.signals
    signals = {name: float(x.ravel()[:count].mean(dtype=float)) for name, x in by_token.items()}
    if confidences is not None:
        signals |= window_signals(confidences[:count], window)
    return {
        "text": output.text,
        "tokens": output.tokens,
        "stop_reason": output.stop_reason,
        "seconds": attempt.seconds,
        **signals,
    }
