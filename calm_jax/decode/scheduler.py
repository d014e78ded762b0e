"""Continuous batching: gives sequences slots and pages, and takes them back."""

import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from calm_jax.cache import CacheFormat
from calm_jax.cache.allocator import OutOfPages, PageAllocator, pages_for
from calm_jax.cache.paged import NO_PAGE
from calm_jax.cache.size import Prompt, room_for, show_bytes
from calm_jax.core.sharding import shards
from calm_jax.decode import loop
from calm_jax.errors import InputError
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.models.base import LanguageModel, cache_shape

_PROMPT = "prompt"  # the owner of the pages that waiting attempts will share

_empty_state = jax.jit(loop.empty_state, static_argnames=("shape", "room"))
_prefill = jax.jit(loop.prefill, donate_argnames="state")
_begin = jax.jit(loop.begin, donate_argnames="state")
_decode = jax.jit(loop.decode, static_argnames="rules", donate_argnames="state")


class Request(NamedTuple):
    tokens: tuple[int, ...]  # whole blocks
    key: np.ndarray  # two words


@dataclasses.dataclass
class Attempt:
    """A request in a slot."""

    index: int
    prompt_length: int  # blocks
    drawn: int = 0
    seconds: float = 0.0  # its share of the device's time
    parts: list[Any] = dataclasses.field(default_factory=list)

    @property
    def draws(self) -> Any:
        """The sampler's results so far, with a leading axis of blocks."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.parts)


def _bucket(length: int) -> int:
    """The least of 32, 64, 96, 128, 192, 256 … positions that holds a prompt."""
    unit = max(2 ** (length - 1).bit_length() // 4, 32)
    return -(-length // unit) * unit


def _device_memory() -> int:
    """For one pool, which is split over the heads and copied along the batch axes."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] * shards(jax.sharding.get_abstract_mesh(), "features")
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


class Scheduler:
    """Runs requests through a fixed number of slots and pages. Creating it compiles everything.

    Attempts at one prompt go in together and share its pages. When pages run out, the newest
    attempt gives way and starts again later; its keys make it draw the same blocks.
    """

    def __init__(
        self,
        model: LanguageModel,
        requests: Sequence[Request],
        rules: loop.Rules,
        *,
        new_blocks: int,
        slots: int,
        kv: CacheFormat,
        budget: int | None = None,
    ) -> None:
        self._model, self._requests, self._rules, self._limit = model, requests, rules, new_blocks
        by_prompt = collections.defaultdict(list)
        for index, request in enumerate(requests):
            by_prompt[request.tokens].append(index)
        self._waiting = collections.deque(i for group in by_prompt.values() for i in group)
        prompts = [Prompt(len(p) // model.block_size, len(n)) for p, n in by_prompt.items()]

        shape = cache_shape(model, kv)
        room = room_for(prompts, new_blocks - 1, slots)  # the last block is never read
        self.room = room if budget is None else shape.within(budget, room)
        if (size := shape.nbytes(self.room)) > _device_memory():
            raise InputError(
                f"A cache of {show_bytes(size)} exceeds the {show_bytes(_device_memory())} of "
                "memory. Give a smaller --kv-budget."
            )
        self._pages = PageAllocator(self.room.pages)
        self._running: dict[int, Attempt] = {}  # by slot, oldest first
        self._prompt: tuple[int, ...] | None = None  # the one that `_start` belongs to
        self._crowded = False  # an attempt gave way, and none has ended since
        self.seconds, self.restarts = 0.0, 0

        self._state = _empty_state(model, shape=shape, room=self.room)
        self._compile({_bucket(prompt.length) for prompt in prompts})

    def _compile(self, buckets: set[int]) -> None:
        self._prefills = {}
        for bucket in buckets:
            arguments = self._prefill_arguments((0,) * bucket * self._model.block_size, [])
            self._prefills[bucket] = _prefill.lower(*arguments).compile()
        program = self._prefills[min(buckets)]
        self._start = jax.tree.map(
            lambda x, sharding: jax.device_put(np.zeros(x.shape, x.dtype), sharding),
            program.out_info[1],
            program.output_shardings[1],
        )
        nobody = np.zeros(self.room.slots, bool), np.full((self.room.slots, 2), NO_PAGE, np.int32)
        self._begin = _begin.lower(self._state, self._start, *nobody).compile()
        arguments = self._model, self._state, self._slots(), 0, False
        self._decode = _decode.lower(*arguments, rules=self._rules).compile()

    @property
    def cache_bytes(self) -> int:
        slots = self._slots()
        arrays = jax.tree.leaves((self._state.pools, slots.table, slots.lengths))
        return sum(array.nbytes for array in arrays)

    def run(self, update: Callable[[Attempt, bool], bool], steps: int = loop.MAX_STEPS) -> None:
        """Calls `update(attempt, has_ended)` after every `steps` blocks or fewer. True ends it."""
        while self._waiting or self._running:
            self._grow(steps)
            while self._admit(steps):
                pass
            for slot, ended in self._step(steps).items():
                if update(self._running[slot], ended) or ended:
                    self._pages.free(self._running.pop(slot).index)
                    self._crowded = False

    def _grow(self, steps: int) -> None:
        """Pages for every attempt's next steps, oldest first."""
        for slot, attempt in list(self._running.items()):
            while slot in self._running:
                with contextlib.suppress(OutOfPages):
                    self._pages.reserve(attempt.index, *self._span(attempt, steps))
                    break
                if self._prompt:
                    self._drop_prompt()
                else:
                    _, newest = self._running.popitem()
                    self._pages.free(newest.index)
                    self._waiting.appendleft(newest.index)
                    self._crowded, self.restarts = True, self.restarts + 1

    def _admit(self, steps: int) -> bool:
        """Starts attempts at the next prompt while there are slots and pages. Did any start?"""
        idle = [slot for slot in range(self.room.slots) if slot not in self._running]
        if self._crowded or not idle or not self._waiting:
            return False
        tokens = self._requests[self._waiting[0]].tokens
        length, seconds = len(tokens) // self._model.block_size, 0.0
        span = self._span(Attempt(0, length), steps)
        if tokens != self._prompt:
            self._drop_prompt()
            if pages_for(span[1]) > self._pages.free_pages:
                return False
            seconds = self._read_prompt(tokens, length)
        chosen = np.zeros(self.room.slots, bool)
        copies = np.full((self.room.slots, 2), NO_PAGE, np.int32)
        while idle and self._prompt:
            # The prompt's last attempt takes over its unfinished page, and the others copy it.
            fits = pages_for(span[1]) - length // PAGE <= self._pages.free_pages
            is_last = not self._waits(tokens, place=1) or not (fits or self._running)
            if pages_for(span[1]) - pages_for(length) > self._pages.free_pages or not (
                fits or is_last
            ):
                break
            slot, index = idle.pop(), self._waiting.popleft()
            self._running[slot], chosen[slot] = Attempt(index, length), True
            self._pages.fork(_PROMPT, index)
            if is_last:
                self._drop_prompt()
            copies[slot] = self._pages.reserve(index, *span) or NO_PAGE
        for slot in np.flatnonzero(chosen).tolist():
            self._running[slot].seconds += seconds / chosen.sum()
        if chosen.any():
            self._state = self._begin(self._state, self._start, chosen, copies)
        return bool(chosen.any())

    def _waits(self, tokens: tuple[int, ...], place: int) -> bool:
        return place < len(self._waiting) and self._requests[self._waiting[place]].tokens == tokens

    def _prefill_arguments(self, tokens: tuple[int, ...], pages: list[int]) -> tuple[Any, ...]:
        length = len(tokens) // self._model.block_size
        padded = np.zeros(_bucket(length) * self._model.block_size, np.int32)
        ids = np.full(pages_for(_bucket(length)), NO_PAGE, np.int32)
        padded[: len(tokens)], ids[: len(pages)] = tokens, pages
        return self._model, self._state, padded, np.int32(length), ids

    def _read_prompt(self, tokens: tuple[int, ...], length: int) -> float:
        self._pages.reserve(_PROMPT, 0, length)
        arguments = self._prefill_arguments(tokens, self._pages.tables[_PROMPT])
        start = time.perf_counter()
        self._state, self._start = jax.block_until_ready(
            self._prefills[_bucket(length)](*arguments)
        )
        self._prompt, seconds = tokens, time.perf_counter() - start
        self.seconds += seconds
        return seconds

    def _drop_prompt(self) -> None:
        if self._prompt:
            self._pages.free(_PROMPT)
            self._prompt = None

    def _span(self, attempt: Attempt, steps: int) -> tuple[int, int]:
        """The positions that it writes in its next `steps`."""
        start = attempt.prompt_length + attempt.drawn
        return start, start + min(steps, self._limit - attempt.drawn - 1)

    def _slots(self) -> loop.Slots:
        count, _, width = self.room
        table = np.full((count, width), NO_PAGE, np.int32)
        counts, keys = np.zeros((3, count), np.int32), np.zeros((count, 2), np.uint32)
        for slot, attempt in self._running.items():
            pages, drawn = self._pages.tables[attempt.index], attempt.drawn
            table[slot, : len(pages)], keys[slot] = pages, self._requests[attempt.index].key
            counts[:, slot] = attempt.prompt_length + drawn, drawn, self._limit - drawn
        return loop.Slots._make([table, *counts, keys])

    def _step(self, steps: int) -> dict[int, bool]:
        """Whether the attempt in each slot has ended."""
        slots, others_wait = self._slots(), bool(self._waiting)
        start = time.perf_counter()
        self._state, *results = self._decode(self._model, self._state, slots, steps, others_wait)
        draws, counts = jax.device_get(results)
        self.seconds += (seconds := time.perf_counter() - start)
        ended = {}
        for slot, attempt in self._running.items():
            new = jax.tree.map(lambda x, slot=slot: x[slot, : counts[slot]], draws)
            attempt.parts.append(new)
            attempt.drawn += int(counts[slot])
            attempt.seconds += seconds * counts[slot] / counts.sum()
            stopped = np.isin(new.value[-1], self._rules.stops).any()
            ended[slot] = attempt.drawn == self._limit or bool(stopped)
        return ended
