"""Attempts at one prompt at a time, which the caller starts, forks and drops."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from calm_jax.cache.allocator import pages_for
from calm_jax.cache.paged import NO_PAGE
from calm_jax.cache.size import CacheShape, Room
from calm_jax.decode import loop
from calm_jax.decode.batch import PROMPT, Attempt, Batch
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.models.base import LanguageModel

_branch = jax.jit(loop.branch, donate_argnames="state")


def room_to_finish(prompt_lengths: Collection[int], new_blocks: int, slots: int) -> Room:
    """Pages for any one of the prompts, and for `slots` attempts at it that all run to the end."""

    def pages(length: int) -> int:
        return pages_for(length) + slots * (pages_for(length + new_blocks - 1) - length // PAGE)

    width = pages_for(max(prompt_lengths) + new_blocks - 1)
    return Room(slots, max(map(pages, prompt_lengths)), width)


class Tree(Batch):
    """The caller numbers the attempts, gives their keys, and keeps at most `slots` running."""

    def __init__(
        self,
        model: LanguageModel,
        rules: loop.Rules,
        shape: CacheShape,
        prompt_lengths: Collection[int],
        new_blocks: int,
        slots: int,
        forks: bool,
    ) -> None:
        room = room_to_finish(prompt_lengths, new_blocks, slots)
        super().__init__(model, rules, shape, room, prompt_lengths, new_blocks)
        self.programs = [*self._prefills.values(), self._begin, self._decode]
        if forks:
            sources = np.arange(slots, dtype=np.int32)
            self._branch = _branch.lower(self._state, sources, self._no_copies()).compile()
            self.programs.append(self._branch)

    @property
    def arrays(self) -> Any:
        """All that it keeps on the device, besides the model."""
        return self._state, self._start

    def ask(self, tokens: tuple[int, ...]) -> None:
        """Drops the last prompt with its attempts, and reads this one."""
        self.drop([attempt.index for attempt in self._running.values()])
        self._drop_prompt()
        self._length = len(tokens) // self._model.block_size
        self._unpaid = self._read_prompt(tokens, self._length)

    def start(self, keys: Mapping[int, np.ndarray]) -> None:
        chosen, copies = np.zeros(self.room.slots, bool), self._no_copies()
        for number, key in keys.items():
            attempt = Attempt(number, self._length, key, seconds=self._unpaid / len(keys))
            chosen[self._seat(attempt, PROMPT, copies)] = True
        self._state, self._unpaid = self._begin(self._state, self._start, chosen, copies), 0.0

    def fork(self, parents: Mapping[int, int], keys: Mapping[int, np.ndarray]) -> None:
        """Starts each attempt in `keys` from where its running parent is."""
        slots = {attempt.index: slot for slot, attempt in self._running.items()}
        sources, copies = np.arange(self.room.slots, dtype=np.int32), self._no_copies()
        for number, key in keys.items():
            parent = self._running[source := slots[parents[number]]]
            child = dataclasses.replace(
                parent, index=number, key=key, seconds=0.0, parts=list(parent.parts)
            )
            sources[self._seat(child, parent.index, copies)] = source
        self._state = self._branch(self._state, sources, copies)

    def drop(self, numbers: Iterable[int]) -> None:
        slots = {attempt.index: slot for slot, attempt in self._running.items()}
        for number in numbers:
            self._pages.free(self._running.pop(slots[number]).index)

    def advance(self, steps: int, until_one_ends: bool) -> list[tuple[Attempt, bool]]:
        """Each running attempt, and whether it has ended. The caller drops those that have."""
        for attempt in self._running.values():
            self._pages.reserve(attempt.index, *self._span(attempt, steps))
        ended = self._step(steps, until_one_ends)
        return [(self._running[slot], has_ended) for slot, has_ended in ended.items()]

    def _no_copies(self) -> np.ndarray:
        return np.full((self.room.slots, 2), NO_PAGE, np.int32)

    def _seat(self, attempt: Attempt, parent: int | str, copies: np.ndarray) -> int:
        """Gives it a slot and the parent's pages, with a copy of the one that both will write."""
        slot = min(set(range(self.room.slots)) - self._running.keys())
        self._running[slot] = attempt
        self._pages.fork(parent, attempt.index, attempt.prompt_length + attempt.drawn)
        copies[slot] = self._pages.reserve(attempt.index, *self._span(attempt, 1)) or NO_PAGE
        return slot
