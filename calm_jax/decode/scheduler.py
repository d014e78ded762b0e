"""Continuous batching: gives sequences slots and pages, and takes them back."""

import collections
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from calm_jax.cache import CacheFormat
from calm_jax.cache.allocator import OutOfPages
from calm_jax.cache.ledger import PROMPT
from calm_jax.cache.paged import NO_PAGE
from calm_jax.cache.size import Prompt, room_for
from calm_jax.core.trees import resident_bytes
from calm_jax.decode import loop
from calm_jax.decode.batch import Attempt, Batch, Interruption, pool_memory
from calm_jax.models.base import LanguageModel, cache_shape


class Request(NamedTuple):
    tokens: tuple[int, ...]  # whole blocks
    key: np.ndarray  # two words


class Scheduler:
    """Runs requests through a fixed number of slots and pages. Creating it compiles everything.

    Attempts at one prompt go in together and share its pages. When pages run out, the newest
    attempt gives way and starts again later; its keys make it draw the same blocks.
    """

    def __init__(
        self,
        model: LanguageModel,
        requests: Sequence[Request],
        rules: loop.LoopRules,
        *,
        new_blocks: int,
        slots: int,
        kv: CacheFormat,
        budget: int | None = None,
        interruption: Interruption | None = None,
    ) -> None:
        self._requests, self._block_size = requests, model.block_size
        by_prompt = collections.defaultdict(list)
        for index, request in enumerate(requests):
            by_prompt[request.tokens].append(index)
        self._waiting = collections.deque(i for group in by_prompt.values() for i in group)
        prompts = [Prompt(len(p) // model.block_size, len(n)) for p, n in by_prompt.items()]

        shape = cache_shape(model, kv)
        work = prompts, new_blocks - 1, slots  # the last block is never read
        room = room_for(*work, shape.ring)
        spare = max(pool_memory() - resident_bytes(model), 0) // 2
        if budget is not None or shape.nbytes(room) > spare > 0:  # few attempts run to the limit
            room = shape.within(spare if budget is None else budget, *work)
        lengths = [prompt.length for prompt in prompts]
        self.batch = Batch(model, rules, shape, room, lengths, new_blocks, interruption)
        self._crowded = False  # an attempt gave way, and none has ended since
        self.restarts = 0

    def run(self, update: Callable[[Attempt, bool], bool], steps: int = loop.MAX_STEPS) -> None:
        """Calls `update(attempt, has_ended)` after every `steps` blocks or fewer. True ends it."""
        while self._waiting or self.batch.running:
            self._grow(steps)
            while self._admit(steps):
                pass
            for slot, ended in self.batch.step(steps, bool(self._waiting)).items():
                if update(self.batch.running[slot], ended) or ended:
                    self.batch.release(slot)
                    self._crowded = False

    def cancel(self, indices: Collection[int]) -> None:
        """These requests do not start."""
        self._waiting = collections.deque(i for i in self._waiting if i not in indices)

    def _grow(self, steps: int) -> None:
        """Pages for every attempt's next steps, oldest first."""
        for slot, attempt in list(self.batch.running.items()):
            while slot in self.batch.running:
                with contextlib.suppress(OutOfPages):
                    self.batch.reserve(attempt, steps)
                    break
                if self.batch.prompt:
                    self.batch.drop_prompt()
                else:
                    newest = self.batch.release(next(reversed(self.batch.running)))
                    self._waiting.appendleft(newest.index)
                    self._crowded, self.restarts = True, self.restarts + 1

    def _admit(self, steps: int) -> bool:
        """Starts attempts at the next prompt while there are slots and pages. Did any start?"""
        idle = [slot for slot in range(self.batch.room.slots) if slot not in self.batch.running]
        if self._crowded or not idle or not self._waiting:
            return False
        tokens, key = self._requests[self._waiting[0]]
        length = len(tokens) // self._block_size
        _, stop = self.batch.span(Attempt(0, length, key), steps)
        seconds = 0.0
        if tokens != self.batch.prompt:
            self.batch.drop_prompt()
            if not self.batch.ledger.can_read(length, stop):
                return False
            seconds = self.batch.read_prompt(tokens, length)
        chosen = np.zeros(self.batch.room.slots, bool)
        copies = self.batch.no_copies()
        while idle and self.batch.prompt:
            # The prompt's last attempt takes over its unfinished page, and the others copy it.
            fits = self.batch.ledger.can_start(length, stop, copying=True)
            is_last = not self._waits(tokens, place=1) or not (fits or self.batch.running)
            if not self.batch.ledger.can_start(length, stop, copying=not is_last):
                break
            slot, index = idle.pop(), self._waiting.popleft()
            self.batch.running[slot] = Attempt(index, length, self._requests[index].key, tokens)
            chosen[slot] = True
            self.batch.ledger.fork(PROMPT, index, length, length)
            if is_last:
                self.batch.drop_prompt()
            copies[slot] = self.batch.reserve(self.batch.running[slot], steps) or NO_PAGE
        for slot in np.flatnonzero(chosen).tolist():
            self.batch.running[slot].seconds += seconds / chosen.sum()
        if chosen.any():
            self.batch.begin(chosen, copies)
        return bool(chosen.any())

    def _waits(self, tokens: tuple[int, ...], place: int) -> bool:
        return place < len(self._waiting) and self._requests[self._waiting[place]].tokens == tokens
