"""Repeated attempts at a task's questions from our own engine, with their signals and costs."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from calm_jax._util.progress import warn
from calm_jax.answers.banks.verifier import Verifier, verified
from calm_jax.answers.banks.writer import attempt_row
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.cache import CacheFormat
from calm_jax.decode import loop
from calm_jax.decode.batch import Attempt
from calm_jax.decode.prompts import EncodedPrompt, Prompts
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.decode.transcript import Output
from calm_jax.models import LanguageModel
from calm_jax.sample.bank import FALLBACK_SHARE, MAX_ATTEMPTS, DrawingCost, require_count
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

    def with_plain_fallback(self, model: LanguageModel, name: str) -> Self:
        """For going on with `name`, which was begun before the fallback went by token."""
        if not self.sampler.counts_blocks(model):
            return self
        warn(
            f"{name} was begun when a block that matched no other was a plain draw at T = 1, and "
            "goes on by that rule. Choose another `out` to sharpen such blocks token by token."
        )
        sampler = dataclasses.replace(self.sampler, plain_fallback=True)
        return dataclasses.replace(self, sampler=sampler)

    def prompts(
        self, model: Any, tokenizer: Tokenizer, task: Task, thinks: bool = False
    ) -> Prompts:
        """`thinks` says that the model has been seen to think, although this is no chat."""
        texts = [task.prompt(question) for question in task.questions]
        chat = self.chat
        encoded = [tokenizer.encode_chat(t, chat) if chat else tokenizer.encode(t) for t in texts]
        opens = bool(opened_by(texts[0]))
        may_think = bool(chat or opens or tokenizer.thinking_mark)
        limit = self.max_new_tokens or task.max_new_tokens
        if not self.max_new_tokens and (task.for_chat or opens or task.asks_for_form or thinks):
            if chat:
                thinks = bool(tokenizer.thinking_mark) if chat.thinking is None else chat.thinking
            limit = THINKING_TOKENS if thinks or opens else limit
            context = getattr(model, "context", limit)
            room = context - max(map(len, encoded)) - getattr(model, "block_size", 1) + 1
            limit = min(limit, max(room, context // 8))
        return Prompts(
            model,
            tokenizer,
            encoded,
            self.sampler,
            limit,
            stop=task.stop,
            stop_early=not may_think,
            thinks=True,
            thinking_budget=self.thinking_budget,
            truncate=self.truncate,
            agreement_draws=self.agreement_draws,
        )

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
    on_row: Callable[[Row], None],
    *,
    system: str,
    wanted: Callable[[Question, int], bool] = lambda question, attempt: True,
    verifier: Verifier | None = None,
    batch_size: int = 16,
    kv_budget: int | None = None,
    deadline: float = math.inf,
) -> DrawingCost:
    """Makes `attempts` attempts at each question in turn, and passes on each as it ends.

    Args:
        wanted: Whether to make a question's attempt of this number. The programs are compiled for
            all of them, so that leaving some out changes no bit of the others.
        deadline: In seconds after compiling. An attempt that is not graded and verified by then is
            dropped, and no more are made.
    """
    require_count(task, attempts)
    began = time.perf_counter()
    places = [(question, number) for question in task.questions for number in range(attempts)]
    if not (pending := {index for index, place in enumerate(places) if wanted(*place)}):
        return DrawingCost()

    def prompt_of(attempt: Attempt) -> EncodedPrompt:
        return prompts[attempt.index // attempts]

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
    scheduler.cancel(set(range(len(places))) - pending)
    start, lengths = time.perf_counter(), []

    def update(attempt: Attempt, has_ended: bool) -> bool:
        # Reading a long text again at every update would take time in its length squared.
        is_due = attempt.drawn <= _SHORT or len(attempt.parts) % (attempt.drawn // _SHORT + 1) == 0
        output = prompts.read(prompt_of(attempt), attempt) if has_ended or is_due else None
        if output and (has_ended or output.stop_reason != "length"):
            question, number = places[attempt.index]
            row = attempt_row(
                system, task, question, number, seed=decoding.seed, **measured(output, attempt)
            )
            row |= {"draws": output.draws, "fallbacks": output.fallbacks}
            row |= decoding.fallback_column(output, prompts.model)
            row |= verified(verifier, row) if verifier else {}
        else:
            row = None
        if time.perf_counter() - start > deadline:
            scheduler.cancel(pending)
            return True
        if row:
            lengths.append(len(row["tokens"]))
            on_row(row)
        return row is not None

    scheduler.run(
        update, _BLOCKS_PER_UPDATE if prompts.max_new_tokens <= _SHORT else loop.MAX_STEPS
    )
    batch = scheduler.batch
    times = time.perf_counter() - start, batch.seconds, start - began
    return DrawingCost(len(lengths), sum(lengths), *times, batch.cache_bytes, scheduler.restarts)


def blocks_in(tokens: list[int], model: LanguageModel) -> int:
    return max(math.ceil(len(tokens) / model.block_size), 1)


def measured(output: Output, attempt: Attempt) -> dict[str, Any]:
    """A signal is its mean over the attempt's tokens, which may end inside a block."""
    signals = attempt.draws.signals
    return {
        "text": output.text,
        "tokens": output.tokens,
        "stop_reason": output.stop_reason,
        "seconds": attempt.seconds,
        **{name: x.ravel()[: len(output.tokens)].mean(dtype=float) for name, x in signals.items()},
    }
