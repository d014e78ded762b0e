"""The one step from prompts to all that a batch needs to continue them."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from calm_jax._store.digests import digest_of
from calm_jax.decode.batch import Attempt, Interruption
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.signals import Observer
from calm_jax.decode.transcript import Output, Transcript
from calm_jax.errors import InputError
from calm_jax.models import BaseAutoencoder, LanguageModel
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


class Prompts(Sequence[EncodedPrompt]):
    """Checks that `model` can continue each of `encoded`, and knows where a continuation ends.

    Args:
        stop: Strings before which a continuation ends.
        stop_early: Whether a token that spells one of them ends a sequence on the device, which
            is sooner than the host would see it.
        thinks: Whether a stop string inside the model's thinking is ignored.
        thinking_budget: The tokens after which an open thought is closed for the model.
        agreement_draws: If it is given, each draw comes with its signals.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        encoded: Sequence[list[int]],
        sampler: Sampler,
        max_new_tokens: int,
        *,
        stop: Sequence[str] = (),
        stop_early: bool = False,
        thinks: bool = False,
        thinking_budget: int | None = None,
        truncate: bool = False,
        agreement_draws: int | None = None,
    ) -> None:
        if isinstance(model, BaseAutoencoder):
            raise InputError("This model is an autoencoder, which continues nothing.")
        if "" in stop:
            raise InputError("A stop string cannot be empty.")
        sampler.check(model)
        counters: dict[Any, Iterator[int]] = collections.defaultdict(itertools.count)
        self._prompts = [
            EncodedPrompt(
                ids,
                _fit(model, tokenizer, ids, max_new_tokens, truncate),
                next(counters[tuple(ids)]),
            )
            for ids in encoded
        ]
        self.model: LanguageModel = sampler.equip(model, tokenizer)
        self.tokenizer, self.stop, self._thinks = tokenizer, stop, thinks
        self.max_new_tokens, self.new_blocks = (
            max_new_tokens,
            -(-max_new_tokens // model.block_size),
        )
        draw: Any = sampler if agreement_draws is None else Observer(sampler, agreement_draws)
        ends = tokenizer.ids_containing(stop) if stop_early else ()
        known_tokens = tokenizer.rows_needed(model.block_size)
        self.rules = LoopRules(draw, (*tokenizer.stops, *ends), known_tokens)
        self._budget = thinking_budget
        if thinking_budget is not None and (
            model.block_size > 1 or thinking_budget >= max_new_tokens
        ):
            raise InputError(
                f"`thinking_budget` is for a token model, and must be below the {max_new_tokens:,} "
                "of `max_new_tokens`, to leave room for the answer."
            )

    def __getitem__(self, index: Any) -> Any:
        return self._prompts[index]

    def __len__(self) -> int:
        return len(self._prompts)

    def transcript(
        self, prompts: Sequence[EncodedPrompt], limit: int, on_text: Any = None
    ) -> Transcript:
        ids = [prompt.ids for prompt in prompts]
        openings = [self.opening(prompt) for prompt in prompts] if self._thinks else None
        return Transcript(self.tokenizer, ids, limit, self.stop, on_text, openings)

    def opening(self, prompt: EncodedPrompt) -> str:
        """The mark with which the prompt itself has opened the thinking, or ""."""
        return opened_by(self.tokenizer.decode(prompt.ids[-16:])) if self._thinks else ""

    def read(self, prompt: EncodedPrompt, attempt: Attempt) -> Output:
        """As if the limit on its length were here. An opening of the thinking is put back."""
        limit = min(self.max_new_tokens, attempt.drawn * self.model.block_size)
        (transcript := self.transcript([prompt], limit)).update(0, attempt.draws)
        output = transcript.outputs[0]
        return dataclasses.replace(output, text=self.opening(prompt) + output.text)

    def interruption(self, prompt_of: Callable[[Attempt], EncodedPrompt]) -> Interruption | None:
        """What closes the thinking at its budget."""

        def closing(attempt: Attempt) -> list[int]:
            text = self.read(prompt_of(attempt), attempt).text
            if reply_start(text) is not None:
                return []
            opener = max(MARKS, key=lambda mark: text.lower().rfind(mark.lower()))
            return self.tokenizer.encode_marked(f"\n{MARKS[opener]}\n\n")

        return None if self._budget is None else Interruption(self._budget, closing)


def _fit(
    model: LanguageModel, tokenizer: Tokenizer, ids: list[int], new_tokens: int, truncate: bool
) -> tuple[int, ...]:
    size, ids = model.block_size, ids or [tokenizer.eos]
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
