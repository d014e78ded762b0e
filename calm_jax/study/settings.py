"""What a study's file says, as checked configs."""

import dataclasses
import math
import re
from typing import Annotated, Literal, NamedTuple, Self

from calm_jax._util.config import Bound, Count, Fraction, Natural, Positive
from calm_jax._util.types import JsonObject
from calm_jax.answers.tasks.task import Task, open_task
from calm_jax.cache.size import parse_bytes
from calm_jax.compress.methods import METHODS
from calm_jax.errors import InputError
from calm_jax.experiments.grid import Labels
from calm_jax.sample.confidence import WINDOW
from calm_jax.settings.base import Settings
from calm_jax.settings.common import Precision
from calm_jax.settings.sampling import Sampling
from calm_jax.settings.tasks import Prompting, Style
from calm_jax.text.chat import Chat

MODES = {"attempts": "Fixed attempts", "resources": "Fixed resources"}
SELECTORS = (
    "first",
    "majority",
    "weighted",
    "confidence",
    "lowest_window",
    "tail",
    "verifier",
    "learned",
)
OWN_TEXT = "questions"  # as `calibration`: further questions of the task, with their answers
CALIBRATION_QUESTIONS = 1000
PRUNING_KEYS = "keep", "threshold_from", "warmup"

_Attempts = Annotated[int, Bound(lambda n: 1 <= n <= 1024, "between 1 and 1024")]
_SPENDING = "strategy", "batch_size", *PRUNING_KEYS
_EXACT = "|".join(name for name, method in METHODS.items() if method.keeps_every_bit)
_ROUNDING = "|".join(name for name, method in METHODS.items() if not method.keeps_every_bit)
_WEIGHTS = re.compile(rf"(?:dense|({_EXACT})|({_ROUNDING})([2348])?)(\+offload)?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Keys(Settings):
    """Of a study's file. Errors name them as they stand there, and not as flags."""

    @staticmethod
    def _spelled(name: str) -> str:
        return name


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conditions(_Keys):
    """What the cells of one budget share. docs/reference/studies.md describes the keys."""

    task: str = "addition"
    questions: Count = 100
    tuning_questions: Count = 50
    shots: Natural | None = None
    style: Style = "direct"
    examples: str | None = None
    grader: str | None = None
    encoding: str = "utf-8"
    chat: bool = False
    template: str | None = None
    system_prompt: str | None = None
    thinking: bool | None = None
    max_new_tokens: Count | None = None
    attempts: _Attempts = 8
    max_attempts: _Attempts = 64
    batch_size: _Attempts = 64
    memory: str | None = None
    deadline: Positive | None = None
    confidence_window: Count = WINDOW
    tolerance: Fraction = 0.02
    verifier: str | None = None
    calibration: str | None = None
    dtype: Precision | None = None
    mesh: str | None = None
    seed: Natural = 0
    # No key: a study that was begun on a file's first questions keeps to them.
    sampled: bool = dataclasses.field(default=True, compare=False, repr=False)

    @property
    def budget(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory, "memory:")

    def chat_options(self) -> Chat | None:
        is_chat = self.chat or self.system_prompt is not None or self.thinking is not None
        return Chat(system_prompt=self.system_prompt, thinking=self.thinking) if is_chat else None

    def open_task(self, extra: int = 0, style: Style | None = None) -> Task:
        """The tuning questions, the reported ones, and then `extra` more."""
        return open_task(
            self.task,
            self.tuning_questions + self.questions + extra,
            dataclasses.replace(Prompting.of(self), style=style or self.style),
            seed=self.seed,
            for_chat=bool(self.chat_options()),
            sampled=self.sampled,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Procedure(_Keys, Sampling):
    """One entry under `decoding`: how attempts are drawn, and how the budget is spent on them."""

    strategy: Literal["independent", "early-stop", "search", "prune"] = "independent"
    max_new_tokens: Count | None = None
    style: Style | None = None
    thinking_budget: Count | None = None
    batch_size: _Attempts | None = None
    certainty: Fraction = 0.95
    beam: _Attempts = 2
    step: Annotated[int, Bound(lambda n: 1 <= n <= 32, "between 1 and 32")] = 4
    keep: Annotated[float, Bound(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 0.5
    threshold_from: Literal["tuning", "first"] = "tuning"
    warmup: _Attempts = 16

    @property
    def drawing(self) -> JsonObject:
        """What decides each attempt, whatever the strategy does with it."""
        return {key: value for key, value in self.changed().items() if key not in _SPENDING}

    @property
    def tunes_threshold(self) -> bool:
        return self.strategy == "prune" and self.threshold_from == "tuning"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(_Keys):
    """A model that the study trains, on further questions of its task."""

    train: str = "tiny-transformer"
    overrides: str = ""
    autoencoder: str | None = None
    autoencoder_overrides: str = ""
    questions: Count = 5000
    vocab_size: Count = 2048

    @property
    def configs(self) -> list[str]:
        return [self.train, self.autoencoder] if self.autoencoder else [self.train]


class Weights(NamedTuple):
    method: str | None  # of `compress`
    bits: int | None
    offload: bool

    @property
    def needs_text(self) -> bool:
        return bool(self.method and METHODS[self.method].calibrated)

    @classmethod
    def parse(cls, name: str) -> Self:
        match = _WEIGHTS.fullmatch("dense+offload" if name == "offload" else name)
        if not match:
            raise InputError(
                f"Cannot read the weights {name!r}. Write dense, offload, lossless, dfloat11, or "
                "rtn, gptq or awq with their bits, as in gptq4. Any may end in +offload."
            )
        exact, rounding, bits, offload = match.groups()
        return cls(exact or rounding, int(bits or 4) if rounding else None, bool(offload))


class Cell(NamedTuple):
    """One system. `labels` has its mode, model, weights, kv and decoding as the file names them.

    In a study of several budgets, its budget's name comes before them.
    """

    labels: Labels
    model: str | Recipe
    weights: Weights
    kv: str
    procedure: Procedure
    selectors: tuple[str, ...]  # of which the tuning questions choose one
    settings: Conditions

    @property
    def verifies(self) -> bool:
        return self.selectors == ("verifier",)

    @property
    def has_deadline(self) -> bool:
        return self.labels["mode"] == "resources"

    @property
    def deadline(self) -> float:
        return (self.has_deadline and self.settings.deadline) or math.inf

    @property
    def memory(self) -> float:
        return math.inf if self.settings.budget is None else self.settings.budget

    @property
    def most_attempts(self) -> int:
        return self.settings.max_attempts if self.has_deadline else self.settings.attempts

    @property
    def most_slots(self) -> int:
        return min(self.most_attempts, self.procedure.batch_size or self.settings.batch_size)

    @property
    def is_independent(self) -> bool:
        return self.procedure.strategy == "independent"

    def require_room_to_prune(self, max_new_tokens: int | None) -> None:
        window = self.settings.confidence_window
        if self.procedure.strategy == "prune" and window >= (max_new_tokens or math.inf):
            raise InputError(
                f"A window of {window} tokens covers all {max_new_tokens} new ones, so nothing "
                "would be pruned. Lower confidence_window."
            )

    def open_task(self) -> Task:
        return self.settings.open_task(style=self.procedure.style)

    @property
    def name(self) -> str:
        name = "/".join(self.labels.values())
        return f"{name}/verifier" if self.verifies else name
