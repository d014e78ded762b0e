"""The one step from prompts to all that a batch needs to continue them."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from calm_jax._store.digests import digest_of
from calm_jax.decode.batch import Attempt, Interruption
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.signals import Observer
from calm_jax.decode.transcript import Output, Transcript
from calm_jax.errors import InputError
from calm_jax.models import BaseAutoencoder, LanguageModel, Model
from calm_jax.models.decoding import without_padding_rows
from calm_jax.text.thinking import MARKS, opened_by, reply_start
from calm_jax.text.tokenizer import Tokenizer


class EncodedPrompt(NamedTuple):
    ids: list[int]
    blocks: tuple[int, ...]  # the ids as whole blocks, filled up on the left
    repeat: int  # how often the same ids came before

    def key(self, seed: int, number: int) -> np.ndarray:
        """Two words. Stored banks depend on this formula."""
        digest = bytes.fromhex(digest_of(f"{seed} {number} {self.ids}"))
        return np.frombuffer(digest[:8], "<u4")


@dataclasses.dataclass(frozen=True)
class Ending:
    """Where a continuation ends, if EOS does not come first.

    Attributes:
        stop: Strings before which it ends.
        stops_early: Whether a token that spells one of them ends a sequence on the device, which
            is sooner than the host would see it.
        may_think: Whether a stop string inside the model's thinking is ignored.
        thinking_budget: The tokens after which an open thought is closed for the model.
    """

    max_new_tokens: int
    stop: Sequence[str] = ()
    stops_early: bool = False
    may_think: bool = False
    thinking_budget: int | None = None

    def check(self, model: LanguageModel) -> None:
        if "" in self.stop:
            raise InputError("A stop string cannot be empty.")
        budget = self.thinking_budget
        if budget is not None and (model.block_size > 1 or budget >= self.max_new_tokens):
            raise InputError(
                "`thinking_budget` is for a token model, and must be below the "
                f"{self.max_new_tokens:,} of `max_new_tokens`, to leave room for the answer."
            )


def continuing(model: LanguageModel | Model) -> LanguageModel:
    if isinstance(model, BaseAutoencoder):
        raise InputError("This model is an autoencoder, which continues nothing.")
    return model


def opening_of(prompt: list[int], tokenizer: Tokenizer) -> str:
    """The mark with which the prompt itself has opened the thinking, or ""."""
    return opened_by(tokenizer.decode(prompt[-16:]))


class Prompts:
    """Checks that `model` can continue each of `encoded`, and reads what it draws after them."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        encoded: Sequence[list[int]],
        observer: Observer,
        ending: Ending,
        truncate: bool,
    ) -> None:
        ending.check(model)
        observer.sampler.check(model)
        self.encoded = in_blocks(model, tokenizer, encoded, ending.max_new_tokens, truncate)

        known_tokens = tokenizer.rows_needed(model.block_size)
        self.model = observer.sampler.equip(without_padding_rows(model, known_tokens), tokenizer)
        self.tokenizer = tokenizer
        self.ending = ending
        self.max_new_tokens = ending.max_new_tokens
        self.new_blocks = math.ceil(ending.max_new_tokens / model.block_size)
        ends = tokenizer.ids_containing(ending.stop) if ending.stops_early else ()
        filler = tokenizer.filler(model.packing) if model.block_size > 1 else None
        self.rules = LoopRules(observer, (*tokenizer.stops, *ends), known_tokens, filler)

    def __iter__(self) -> Iterator[EncodedPrompt]:
        return iter(self.encoded)

    def transcript(
        self,
        prompts: Sequence[EncodedPrompt],
        limit: int,
        on_text: Callable[[int, str], None] | None = None,
    ) -> Transcript:
        ids = [prompt.ids for prompt in prompts]
        openings = [self.opening(prompt) for prompt in prompts] if self.ending.may_think else None
        return Transcript(self.tokenizer, ids, limit, self.ending.stop, on_text, openings)

    def opening(self, prompt: EncodedPrompt) -> str:
        return opening_of(prompt.ids, self.tokenizer) if self.ending.may_think else ""

    def read(self, prompt: EncodedPrompt, attempt: Attempt) -> Output:
        """As if the limit on its length were here. An opening of the thinking is put back."""
        limit = min(self.max_new_tokens, attempt.drawn * self.model.block_size)
        transcript = self.transcript([prompt], limit)
        transcript.update(0, attempt.draws)
        output = transcript.outputs[0]
        return dataclasses.replace(output, text=self.opening(prompt) + output.text)

    def may_have_stopped(self, attempt: Attempt) -> bool:
        """Whether its newest blocks may complete a stop string. It spares `read` the whole text."""
        if not self.ending.stop:
            return False
        # A token has a byte or more, and the first of a text may lose its space.
        longest = max(len(string.encode()) for string in self.ending.stop)
        needed = attempt.parts[-1].value.size + longest
        tokens: list[int] = []
        for part in reversed(attempt.parts):
            tokens[:0] = part.value.ravel().tolist()
            if len(tokens) >= needed:
                text = self.tokenizer.decode(tokens)
                return any(string in text for string in self.ending.stop)
        return True

    def interruption(self, prompt_of: Callable[[Attempt], EncodedPrompt]) -> Interruption | None:
        """What closes the thinking at its budget."""

        def closing(attempt: Attempt) -> list[int]:
            text = self.read(prompt_of(attempt), attempt).text
            if reply_start(text) is not None:
                return []
            opener = max(MARKS, key=lambda mark: text.lower().rfind(mark.lower()))
            return self.tokenizer.encode_marked(f"\n{MARKS[opener]}\n\n")

        budget = self.ending.thinking_budget
        return None if budget is None else Interruption(budget, closing)


def in_blocks(
    model: LanguageModel,
    tokenizer: Tokenizer,
    encoded: Sequence[list[int]],
    new_tokens: int,
    truncate: bool,
) -> list[EncodedPrompt]:
    prompts, repeats = [], collections.Counter[tuple[int, ...]]()
    for ids in encoded:
        blocks = _fit(model, tokenizer, ids, new_tokens, truncate)
        prompts.append(EncodedPrompt(ids, blocks, repeats[tuple(ids)]))
        repeats[tuple(ids)] += 1
    return prompts


def _fit(
    model: LanguageModel, tokenizer: Tokenizer, ids: list[int], new_tokens: int, truncate: bool
) -> tuple[int, ...]:
    size = model.block_size
    ids = ids or [tokenizer.eos]
    room = (model.context - new_tokens) // size * size
    if len(ids) > room:
        can_fit = room > len(tokenizer.prefix)
        if not (truncate and can_fit):
            raise InputError(
                f"A prompt of {len(ids)} tokens and {new_tokens} new ones exceed the model's "
                f"context of {model.context}, in blocks of {size}. Lower `max_new_tokens`"
                + (", or drop the prompt's start with `truncate`." if can_fit else ".")
            )
        ids = tokenizer.prefix + ids[len(tokenizer.prefix) - room :]
    return (tokenizer.filler(model.packing),) * (-len(ids) % size) + tuple(ids)
