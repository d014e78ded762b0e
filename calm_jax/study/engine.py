"""A language model as an `Engine`, with its memory measured."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import PyTree

from calm_jax.answers.banks.columns import LOWEST_WINDOW
from calm_jax.answers.banks.verifier import Verifier
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.core.trees import HOST_MEMORY
from calm_jax.decode.batch import Attempt
from calm_jax.decode.loop import MAX_STEPS
from calm_jax.decode.tree import Tree, room_to_finish
from calm_jax.models import LanguageModel
from calm_jax.models.base import cache_shape
from calm_jax.plan.memory import bytes_on_a_device
from calm_jax.sample.confidence import WINDOW, window_signals
from calm_jax.sample.drawing import Decoding, measured
from calm_jax.sample.judge import Judge
from calm_jax.study.question import Replies, Reply
from calm_jax.text.tokenizer import Tokenizer

_FEWEST_STEPS = 4


def _on_a_device(tree: PyTree) -> int:
    arrays = [x for x in jax.tree.leaves(tree) if x.sharding.memory_kind != HOST_MEMORY]
    return bytes_on_a_device(arrays)


def _temporaries(program: jax.stages.Compiled) -> int:
    sizes = program.memory_analysis()
    assert sizes
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class ModelEngine:
    """Its attempts are those of `calm sample`. `resize` must come before the first question."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        task: Task,
        decoding: Decoding,
        verifier: Verifier | None = None,
        forks: bool = False,
        window: int = WINDOW,
    ) -> None:
        prompts = decoding.prompts(model, tokenizer, task)
        self._prompts = prompts
        self._model = prompts.model
        self._decoding = decoding
        self._forks = forks
        self._window = window
        self._by_id = dict(zip((question.id for question in task.questions), prompts, strict=True))
        self._lengths = {len(prompt.blocks) // model.block_size for prompt in prompts}
        self.max_new_tokens = prompts.max_new_tokens
        self._shape = cache_shape(model, decoding.kv)
        self.slots = 0
        self._judge = verifier if isinstance(verifier, Judge) else None
        self._measured: dict[tuple[int, int], dict[str, int]] = {}
        if self._judge:
            for question in task.questions:
                self._judge.compile(question.text, ["0", " the" * self.max_new_tokens])

    def least_bytes(self, slots: int) -> int:
        """What is known without compiling: the weights, and the cache if devices split it best."""
        room = room_to_finish(self._lengths, self._prompts.new_blocks, slots, self._shape.ring)
        cache = self._shape.nbytes(room._replace(width=0, ring=0)) // jax.device_count()
        return _on_a_device((self._model, self._judge and self._judge.model)) + cache

    def resize(self, slots: int) -> None:
        """Allocates and compiles, and runs no model."""
        if slots != self.slots:
            if self.slots:
                del self._tree  # two pools at once might not fit
            sizes = self._lengths, self._prompts.new_blocks, slots
            closing = self._prompts.interruption(lambda _: self._prompt)
            rules = self._prompts.rules
            self._tree: Tree = Tree(self._model, rules, self._shape, *sizes, self._forks, closing)
            self.slots = slots

    def memory(self) -> dict[str, int]:
        """Measured again only for other slots, or when a verifier has compiled more."""
        key = self.slots, len(self._judge.programs) if self._judge else 0
        if key not in self._measured:
            self._measured[key] = self._measure()
        return self._measured[key]

    def _measure(self) -> dict[str, int]:
        room, judge = self._tree.batch.room, self._judge
        programs = [*self._tree.batch.programs, *(judge.programs.values() if judge else ())]
        tables = 4 * room.slots * (room.width + room.ring + 5)  # `loop.Slots`, sent to each step
        return {
            "weights": _on_a_device(self._model),
            "verifier": _on_a_device(judge and judge.model),
            "cache": _on_a_device(self._tree.batch.arrays) + tables,
            "temporaries": max(map(_temporaries, programs)),
        }

    def ask(self, question: Question) -> None:
        self._prompt = self._by_id[question.id]
        self._tree.ask(self._prompt.blocks)

    def start(self, numbers: Sequence[int]) -> None:
        self._tree.start(self._keys(numbers))

    def fork(self, parents: Mapping[int, int]) -> None:
        self._tree.fork(parents, self._keys(parents))

    def drop(self, numbers: Iterable[int]) -> None:
        self._tree.drop(numbers)

    @property
    def _attempts(self) -> dict[int, Attempt]:
        return {attempt.index: attempt for attempt in self._tree.batch.running.values()}

    @property
    def running(self) -> list[int]:
        return list(self._attempts)

    def advance(self, steps: int | None, until_one_ends: bool) -> Replies:
        ended = Replies()
        for attempt, has_ended in self._tree.advance(steps or self._stride(), until_one_ends):
            if has_ended or self._prompts.may_have_stopped(attempt):
                reply = self._reply(attempt)
                if has_ended or reply["stop_reason"] != "length":
                    ended[attempt.index] = reply
        self.drop(ended)
        return ended

    def _stride(self) -> int:
        """Each return to the host takes time, and long attempts lose little by a late one."""
        longest = max(attempt.drawn for attempt in self._attempts.values())
        return min(max(longest // 8, _FEWEST_STEPS), MAX_STEPS)

    def read(self, numbers: Iterable[int]) -> Replies:
        attempts = self._attempts
        return {number: self._reply(attempts[number]) for number in numbers}

    def lowest_windows(self) -> dict[int, float]:
        so_far = {number: attempt.confidences for number, attempt in self._attempts.items()}
        return {
            number: window_signals(confidences, self._window)[LOWEST_WINDOW]
            for number, confidences in so_far.items()
            if confidences is not None and len(confidences) >= self._window
        }

    def _reply(self, attempt: Attempt) -> Reply:
        output = self._prompts.read(self._prompt, attempt)
        fallbacks = self._decoding.fallback_column(output, self._model)
        return measured(output, attempt, self._window) | fallbacks

    def _keys(self, numbers: Iterable[int]) -> dict[int, np.ndarray]:
        return {number: self._decoding.key(self._prompt, number) for number in numbers}
