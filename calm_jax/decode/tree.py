"""Attempts at one prompt at a time, which the caller starts, forks and drops."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from calm_jax.cache.ledger import PROMPT
from calm_jax.cache.paged import NO_PAGE
from calm_jax.cache.size import CacheCapacity, CacheShape, Prompt, room_for
from calm_jax.decode import loop
from calm_jax.decode.batch import Attempt, Batch, Interruption
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.models.base import LanguageModel


def room_to_finish(
    prompt_lengths: Collection[int], new_blocks: int, slots: int, ring: int
) -> CacheCapacity:
    """Pages for any one of the prompts, and for `slots` attempts at it that all run to the end."""

    def room(length: int) -> CacheCapacity:
        room = room_for([Prompt(length, slots)], new_blocks - 1, slots, ring)
        # The prompt keeps its unfinished page, unless that is in a window.
        return room._replace(pages=room.pages + (not ring and length % PAGE > 0))

    return CacheCapacity._make(map(max, zip(*map(room, prompt_lengths), strict=True)))


class Tree:
    """The caller numbers the attempts, gives their keys, and keeps at most `slots` running."""

    def __init__(
        self,
        model: LanguageModel,
        rules: loop.LoopRules,
        shape: CacheShape,
        prompt_lengths: Collection[int],
        new_blocks: int,
        slots: int,
        forks: bool,
        interruption: Interruption | None = None,
    ) -> None:
        room = room_to_finish(prompt_lengths, new_blocks, slots, shape.ring)
        self.batch = Batch(
            model, rules, shape, room, prompt_lengths, new_blocks, interruption, forks
        )
        self._block_size = model.block_size

    def ask(self, tokens: tuple[int, ...]) -> None:
        """Drops the last prompt with its attempts, and reads this one."""
        self.drop([attempt.index for attempt in self.batch.running.values()])
        self.batch.drop_prompt()
        self._tokens = tokens
        self._length = len(tokens) // self._block_size
        self._unpaid = self.batch.read_prompt(tokens, self._length)

    def start(self, keys: Mapping[int, np.ndarray]) -> None:
        chosen, copies = np.zeros(self.batch.room.slots, bool), self.batch.no_copies()
        for number, key in keys.items():
            seconds = self._unpaid / len(keys)
            attempt = Attempt(number, self._length, key, self._tokens, seconds=seconds)
            chosen[self._seat(attempt, PROMPT, copies)] = True
        self.batch.begin(chosen, copies)
        self._unpaid = 0.0

    def fork(self, parents: Mapping[int, int], keys: Mapping[int, np.ndarray]) -> None:
        """Starts each attempt in `keys` from where its running parent is."""
        slots = {attempt.index: slot for slot, attempt in self.batch.running.items()}
        sources, copies = np.arange(self.batch.room.slots, dtype=np.int32), self.batch.no_copies()
        for number, key in keys.items():
            source = slots[parents[number]]
            parent = self.batch.running[source]
            child = dataclasses.replace(
                parent, index=number, key=key, seconds=0.0, parts=list(parent.parts)
            )
            sources[self._seat(child, parent.index, copies)] = source
        self.batch.branch(sources, copies)

    def drop(self, numbers: Iterable[int]) -> None:
        slots = {attempt.index: slot for slot, attempt in self.batch.running.items()}
        for number in numbers:
            self.batch.release(slots[number])

    def advance(self, steps: int, until_one_ends: bool) -> list[tuple[Attempt, bool]]:
        """Each running attempt, and whether it has ended. The caller drops those that have."""
        for attempt in self.batch.running.values():
            self.batch.reserve(attempt, steps)
        ended = self.batch.step(steps, until_one_ends)
        return [(self.batch.running[slot], has_ended) for slot, has_ended in ended.items()]

    def _seat(self, attempt: Attempt, parent: int | str, copies: np.ndarray) -> int:
        """Gives it a slot and the parent's pages, with a copy of the one that both will write."""
        slot = min(set(range(self.batch.room.slots)) - self.batch.running.keys())
        self.batch.running[slot] = attempt
        prompt = attempt.prompt_length
        self.batch.ledger.fork(parent, attempt.index, prompt, prompt + attempt.drawn)
        copies[slot] = self.batch.reserve(attempt, 1) or NO_PAGE
        return slot
