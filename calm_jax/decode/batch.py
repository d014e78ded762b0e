"""Attempts in a fixed number of slots and pages, and the compiled programs that advance them."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from calm_jax._util.progress import warn
from calm_jax.cache.allocator import Copy, pages_for
from calm_jax.cache.ledger import PROMPT, Ledger
from calm_jax.cache.paged import NO_PAGE
from calm_jax.cache.size import CacheCapacity, CacheShape, show_bytes
from calm_jax.core.mesh import device_memory, is_attached, target_device
from calm_jax.core.sharding import shards
from calm_jax.core.trees import Flat, resident_bytes
from calm_jax.core.types import compute_dtype, exact_products
from calm_jax.decode import loop
from calm_jax.decode.penalties import seen_in
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.signals import AGREEMENT, LOG_PROBABILITY, Observed, Observer, Signals
from calm_jax.errors import InputError
from calm_jax.kernels import graphs
from calm_jax.kernels.decoding_loop import DECODING_LOOP
from calm_jax.models.base import HasLogits, LanguageModel

_SMALL_MODEL = 2**24  # bytes
_DESCRIBED = 32  # blocks of a prompt at a time


def _of_flat(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    return functools.wraps(function)(
        lambda model, *rest, **static: function(model.whole(), *rest, **static)
    )


_empty_state = jax.jit(_of_flat(loop.empty_state), static_argnames=("shape", "room"))
_prefill = jax.jit(_of_flat(loop.prefill), static_argnames="gives_states", donate_argnames="state")
_describe = jax.jit(_of_flat(loop.describe), static_argnames="observer")
_begin = jax.jit(loop.begin, donate_argnames="state")
_branch = jax.jit(loop.branch, donate_argnames="state")
_decode = jax.jit(_of_flat(loop.decode), static_argnames="rules", donate_argnames="state")


class Wishes(NamedTuple):
    """What an attempt in an open batch decides for itself."""

    observer: Observer  # it differs from the batch's only in its `values`
    limit: int  # blocks
    describes_prompt: bool = False


@dataclasses.dataclass
class Attempt:
    """A request in a slot."""

    index: int
    prompt_length: int  # blocks
    key: np.ndarray  # two words
    prompt: tuple[int, ...] = ()  # its tokens
    drawn: int = 0
    seconds: float = 0.0  # its share of the device's time
    parts: list[Observed] = dataclasses.field(default_factory=list)
    forced: Sequence[int] = ()  # what an interruption has put in
    wishes: Wishes | None = None
    prompt_signals: Signals | None = None  # if wished for, of all its blocks but the first

    @property
    def draws(self) -> Observed:
        """The sampler's results so far, with a leading axis of blocks."""
        return jax.tree.map(lambda *parts: np.concatenate(parts), *self.parts)

    @property
    def confidences(self) -> np.ndarray | None:
        """Each token's log-probability so far, or for CALM its agreement, if that is measured."""
        for name in LOG_PROBABILITY, AGREEMENT:
            if name in self.parts[0].signals:
                return np.concatenate([part.signals[name] for part in self.parts]).ravel()
        return None


def _bucket(length: int) -> int:
    """The least of 32, 64 … 256, 320, 384, 448, 512, 640 … positions that holds a prompt."""
    unit = max(2 ** (length - 1).bit_length() // 8, 32)
    return -(-length // unit) * unit


def compiler_options(model: LanguageModel) -> dict[str, Any]:
    """For a loop that decodes with `model`."""
    # A graph's trial has one device, and XLA keeps a loop that talks to others out of a graph.
    is_alone = jax.sharding.get_abstract_mesh().size <= 1
    if is_alone and DECODING_LOOP.choose(dtype=compute_dtype().name) == "graph":
        return graphs.COMPILER_OPTIONS
    if target_device().platform != "cpu" or resident_bytes(model) < _SMALL_MODEL:
        return {}
    # XLA:CPU makes one function, on one thread, of a loop that it mistakes for a small one.
    return {"xla_disable_hlo_passes": "small-while-loop-hoisting"}


def pool_memory() -> int:
    """For one pool, which is split over the heads and copied along the batch axes."""
    parts = shards(jax.sharding.get_abstract_mesh(), "features")
    return device_memory() * (1 if jax.default_backend() == "cpu" else parts)


class Interruption(NamedTuple):
    """When an attempt has drawn `after` tokens, it goes on with `tokens(attempt)`."""

    after: int
    tokens: Callable[[Attempt], list[int]]


class Batch:
    """Creating it compiles everything. Its holder decides which attempt gets a slot, and when.

    Attributes:
        running: The attempts by slot, oldest first.
        prompt: The one that was read last, while its pages are kept.
    """

    def __init__(
        self,
        model: LanguageModel,
        rules: loop.LoopRules,
        shape: CacheShape,
        room: CacheCapacity,
        prompt_lengths: Iterable[int],
        new_blocks: int,
        interruption: Interruption | None = None,
        forks: bool = False,
    ) -> None:
        size = shape.nbytes(room)
        if size > pool_memory():
            raise InputError(
                f"A cache of {show_bytes(size)} exceeds the {show_bytes(pool_memory())} of "
                "memory. Give a smaller `kv_budget`."
            )
        self._model = model
        self._has_logits = isinstance(model, HasLogits)
        self._flat = Flat.of(model)
        self._rules = rules
        self._limit = new_blocks
        self._interruption = interruption
        self.room = room
        self.ledger = Ledger(room, new_blocks - 1)  # the last block is never read
        self.running: dict[int, Attempt] = {}
        self.prompt: tuple[int, ...] | None = None
        self.seconds = self.prompt_seconds = 0.0
        self._empty_state = functools.partial(_empty_state, self._flat, shape=shape, room=room)
        self._state = self._empty_state()
        with exact_products(shape.dtype):
            self._compile(set(map(_bucket, prompt_lengths)), forks)

    def _compile(self, buckets: set[int], forks: bool) -> None:
        self._prefills = {}
        describes = self._rules.is_open and self._has_logits
        for bucket in buckets:
            arguments = self._prefill_arguments((0,) * self._model.block_size, bucket, [])
            self._prefills[bucket] = _prefill.lower(*arguments, gives_states=describes).compile()
        program = self._prefills[min(buckets)]
        self._start = jax.tree.map(
            lambda x, sharding: jax.device_put(np.zeros(x.shape, x.dtype), sharding),
            program.out_info[1],
            program.output_shardings[1],
        )
        nobody = np.zeros(self.room.slots, bool), self.no_copies()
        self._begin = _begin.lower(self._state, self._start, *nobody, self._slots().rings).compile()
        self._decode = self._compile_decode()
        self.programs = [*self._prefills.values(), self._begin, self._decode]
        if describes:
            hidden = self._state.hidden
            states = np.zeros((_DESCRIBED, hidden.shape[1]), hidden.dtype)
            blocks = np.zeros((_DESCRIBED, self._model.block_size), np.int32)
            lowered = _describe.lower(self._flat, states, blocks, observer=self._rules.sampler)
            self._describe = lowered.compile()
        if forks:
            sources = np.arange(self.room.slots, dtype=np.int32)
            arrays = self._state, sources, self.no_copies(), self._slots().rings
            self._branch = _branch.lower(*arrays).compile()
            self.programs.append(self._branch)

    def _compile_decode(self) -> jax.stages.Compiled:
        lowered = _decode.lower(self._flat, self._state, self._slots(), 0, False, rules=self._rules)
        options = compiler_options(self._model)
        if options != graphs.COMPILER_OPTIONS or not is_attached(target_device()):
            return lowered.compile(options)
        try:
            return self._recorded(lowered.compile(options))
        except jax.errors.JaxRuntimeError as failure:
            warn(f"The host drives each step, since a CUDA graph failed: {failure!s:.200}")
        # The failed call may have used the pool up. If not, there may be no room for a second.
        del self._state
        self._state = self._empty_state()
        return lowered.compile()

    def _recorded(self, graph: jax.stages.Compiled) -> jax.stages.Compiled:
        """Calls it for no steps, since it may hold operations that its trial lacked.

        The first call records the graph. Its results are kept, so that those of the second lie
        elsewhere and the graph is updated, as it is in later calls.
        """
        kept = []
        for _ in range(2):
            results = graph(self._flat, self._state, self._slots(), 0, False)
            self._state, *draws = jax.block_until_ready(results)
            kept.append(draws)
        return graph

    @property
    def arrays(self) -> tuple[loop.State, loop.PromptEnd]:
        """All that it keeps on the device, besides the model."""
        return self._state, self._start

    def no_copies(self) -> np.ndarray:
        """For each slot, a page to copy and where to."""
        return np.full((self.room.slots, 2), NO_PAGE, np.int32)

    def begin(self, chosen: np.ndarray, copies: np.ndarray) -> None:
        """Puts the `chosen` slots at the end of the prompt."""
        self._state = self._begin(self._state, self._start, chosen, copies, self._slots().rings)

    def branch(self, sources: np.ndarray, copies: np.ndarray) -> None:
        """Puts each slot where the one in `sources` is."""
        self._state = self._branch(self._state, sources, copies, self._slots().rings)

    def release(self, slot: int) -> Attempt:
        attempt = self.running.pop(slot)
        self.ledger.free(attempt.index)
        return attempt

    @property
    def cache_bytes(self) -> int:
        slots = self._slots()
        arrays = jax.tree.leaves((self._state.pools, slots.table, slots.rings, slots.lengths))
        return sum(array.nbytes for array in arrays)

    def _prefill_arguments(
        self, tokens: tuple[int, ...], bucket: int, pages: list[int]
    ) -> tuple[PyTree, ...]:
        length = len(tokens) // self._model.block_size
        padded = np.zeros(bucket * self._model.block_size, np.int32)
        ids = np.full(pages_for(bucket), NO_PAGE, np.int32)
        padded[: len(tokens)], ids[: len(pages)] = tokens, pages
        return self._flat, self._state, padded, np.int32(length), ids

    def read_prompt(self, tokens: tuple[int, ...], length: int) -> float:
        bucket = min(size for size in self._prefills if size >= length)
        arguments = self._prefill_arguments(tokens, bucket, self.ledger.read(length))
        start = time.perf_counter()
        results = jax.block_until_ready(self._prefills[bucket](*arguments))
        self._state, self._start, self._prompt_states = results
        self.prompt, seconds = tokens, time.perf_counter() - start
        self.seconds += seconds
        self.prompt_seconds += seconds
        return seconds

    def describe_prompt(self) -> Signals:
        """The signals of the prompt's blocks after its first, in an open batch."""
        blocks = np.array(self.prompt, np.int32).reshape(-1, self._model.block_size)
        count, states = len(blocks) - 1, np.asarray(self._prompt_states)
        following = np.pad(blocks[1:], [(0, len(states) - count), (0, 0)])
        spans = [slice(start, start + _DESCRIBED) for start in range(0, count or 1, _DESCRIBED)]
        parts = [self._describe(self._flat, states[span], following[span]) for span in spans]
        return jax.tree.map(lambda *each: np.concatenate(each)[:count], *parts)

    def drop_prompt(self) -> None:
        if self.prompt:
            self.ledger.free(PROMPT)
            self.prompt = None

    def _left(self, attempt: Attempt) -> int:
        return (attempt.wishes.limit if attempt.wishes else self._limit) - attempt.drawn

    def _sampler(self, attempt: Attempt) -> Sampler | Observer:
        return attempt.wishes.observer if attempt.wishes else self._rules.sampler

    def span(self, attempt: Attempt, steps: int) -> tuple[int, int]:
        """The positions that it writes in its next `steps`."""
        start = attempt.prompt_length + attempt.drawn
        return start, start + min(steps, self._left(attempt) - 1)

    def reserve(self, attempt: Attempt, steps: int) -> Copy | None:
        return self.ledger.reserve(attempt.index, attempt.prompt_length, *self.span(attempt, steps))

    def _slots(self) -> loop.Slots:
        count, width, ring = self.room.slots, self.room.width, self.room.ring
        table, rings = (np.full((count, n), NO_PAGE, np.int32) for n in (width, ring))
        counts, keys = np.zeros((3, count), np.int32), np.zeros((count, 2), np.uint32)
        for slot, attempt in self.running.items():
            pages, drawn = self.ledger.pages.tables[attempt.index], attempt.drawn
            table[slot, : len(pages)], keys[slot] = pages, attempt.key
            counts[:, slot] = attempt.prompt_length + drawn, drawn, self._left(attempt)
            rings[slot] = self.ledger.ring(attempt.index, attempt.prompt_length)
        optional = rings if ring else None, self._forced(), self._seen(), self._values()
        return loop.Slots._make([table, *counts, keys, *optional])

    def _values(self) -> np.ndarray | None:
        """An idle slot takes those of a busy one, so that it makes no other branch run."""
        if not self._rules.is_open:
            return None
        own = {slot: self._sampler(attempt).values for slot, attempt in self.running.items()}
        idle = next(iter(own.values()), self._rules.sampler.values)
        return np.stack([own.get(slot, idle) for slot in range(self.room.slots)])

    def _seen(self) -> np.ndarray | None:
        """Made anew for each call, so that forks, restarts and new attempts need no care."""
        if not (self._rules.sampler.penalises or (self._rules.is_open and self._has_logits)):
            return None
        seen = np.zeros((self.room.slots, self._vocab_size), np.uint8)
        for slot, attempt in self.running.items():
            if not self._sampler(attempt).penalises:
                continue
            prompt = itertools.dropwhile(lambda x: x == self._rules.filler, attempt.prompt)
            drawn = [token for part in attempt.parts for token in part.value.ravel().tolist()]
            seen[slot] = seen_in(list(prompt), drawn, self._vocab_size)
        return seen

    @functools.cached_property
    def _vocab_size(self) -> int:
        assert isinstance(self._model, HasLogits)
        logits = jax.eval_shape(
            lambda m, hidden: m.logits(hidden[0]), self._model, self._state.hidden
        )
        return len(logits)

    def _forced(self) -> np.ndarray | None:
        if not self._interruption:
            return None
        forced = np.full((self.room.slots, loop.MAX_STEPS), -1, np.int32)
        for slot, attempt in self.running.items():
            used = max(attempt.drawn - self._interruption.after, 0)
            due = attempt.forced[used : used + loop.MAX_STEPS]
            forced[slot, : len(due)] = due
        return forced

    def _interrupt(self, steps: int) -> int:
        """The steps that take no attempt past the point where it may be interrupted."""
        if not self._interruption:
            return steps
        for attempt in self.running.values():
            left = self._interruption.after - attempt.drawn
            if left > 0:
                steps = min(steps, left)
            elif left == 0:
                attempt.forced = self._interruption.tokens(attempt)
        return steps

    def step(self, steps: int, others_wait: bool) -> dict[int, bool]:
        """Whether the attempt in each slot has ended."""
        steps = self._interrupt(steps)
        slots, start = self._slots(), time.perf_counter()
        self._state, *results = self._decode(self._flat, self._state, slots, steps, others_wait)
        draws, counts = jax.device_get(results)
        seconds = time.perf_counter() - start
        self.seconds += seconds
        ended = {}
        for slot, attempt in self.running.items():
            new = jax.tree.map(lambda x, slot=slot: x[slot, : counts[slot]], draws)
            attempt.parts.append(new)
            attempt.drawn += int(counts[slot])
            attempt.seconds += seconds * counts[slot] / counts.sum()
            stopped = np.isin(new.value[-1], self._rules.stops).any()
            ended[slot] = not self._left(attempt) or bool(stopped)
        return ended
