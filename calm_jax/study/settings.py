"""What a study's file says, as checked configs."""

import dataclasses
import math
import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from calm_jax._util.config import Bound, Config, Count, Fraction, Natural, NonNegative, Positive
from calm_jax.answers.tasks.task import Task, open_task
from calm_jax.cache.size import parse_bytes
from calm_jax.compress.methods import METHODS
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.settings.tasks import Prompting, Style
from calm_jax.text.chat import Chat

MODES = {"attempts": "Fixed attempts", "resources": "Fixed resources"}
SELECTORS = "first", "majority", "weighted", "confidence", "verifier", "learned"
LATER_KEYS = "template", "system_prompt", "thinking"
OWN_TEXT = "questions"  # as `calibration`: further questions of the task, with their answers
CALIBRATION_QUESTIONS = 1000

_Attempts = Annotated[int, Bound(lambda n: 1 <= n <= 1024, "between 1 and 1024")]
_EXACT, _ROUNDING = (
    "|".join(n for n, m in METHODS.items() if m.keeps_every_bit == x) for x in (1, 0)
)
_WEIGHTS = re.compile(rf"(?:dense|({_EXACT})|({_ROUNDING})([2348])?)(\+offload)?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Config):
    """What the cells of one budget share. docs/reference/studies.md describes the keys."""

    task: str = "addition"
    questions: Count = 100
    tuning_questions: Count = 50
    shots: Natural | None = None
    style: Literal["direct", "steps"] = "direct"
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
    tolerance: Fraction = 0.02
    verifier: str | None = None
    calibration: str | None = None
    dtype: Literal["float32", "bfloat16"] | None = None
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

    def open_task(
        self, extra: int = 0, edition: int | None = None, style: Style | None = None
    ) -> Task:
        """The tuning questions, the reported ones, and then `extra` more."""
        return open_task(
            self.task,
            self.tuning_questions + self.questions + extra,
            Prompting(
                style=style or self.style,
                shots=self.shots,
                examples=self.examples,
                grader=self.grader,
                encoding=self.encoding,
                template=self.template,
            ),
            seed=self.seed,
            for_chat=bool(self.chat_options()),
            sampled=self.sampled,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Procedure(Config):
    """One entry under `decoding`: how attempts are drawn, and how the budget is spent on them."""

    strategy: Literal["independent", "early-stop", "search"] = "independent"
    temperature: NonNegative = 1.0
    top_k: Count | None = None
    top_p: Positive = 1.0
    semantic: Count | None = None
    candidates: Count | None = None
    exact: bool = False
    # The repr names cells' folders, so later keys stay out of it.
    by_token: bool = dataclasses.field(default=False, repr=False)
    random_neighbours: bool = dataclasses.field(default=False, repr=False)
    min_p: Fraction = dataclasses.field(default=0.0, repr=False)
    max_new_tokens: Count | None = dataclasses.field(default=None, repr=False)
    style: Literal["direct", "steps"] | None = dataclasses.field(default=None, repr=False)
    thinking_budget: Count | None = dataclasses.field(default=None, repr=False)
    batch_size: _Attempts | None = None
    certainty: Fraction = 0.95
    beam: _Attempts = 2
    step: Annotated[int, Bound(lambda n: 1 <= n <= 32, "between 1 and 32")] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampler()  # making one checks it

    def later_keys(self) -> dict[str, Any]:
        keys = "min_p", "max_new_tokens", "style", "thinking_budget", "random_neighbours"
        return {key: value for key in keys if (value := getattr(self, key))}

    def sampler(self) -> Sampler:
        names = {field.name for field in dataclasses.fields(Sampler)} - {"plain_fallback"}
        return Sampler(**{name: getattr(self, name) for name in names})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(Config):
    """A model that the study trains, on further questions of its task."""

    train: str = "tiny-transformer"
    overrides: str = ""
    autoencoder: str | None = None
    autoencoder_overrides: str = ""
    questions: Count = 5000
    vocab_size: Count = 2048


class Weights(NamedTuple):
    method: str | None  # of `compress`
    bits: int | None
    offload: bool

    @property
    def needs_text(self) -> bool:
        return bool(self.method and METHODS[self.method].calibrated)

    @classmethod
    def parse(cls, name: str) -> Self:
        if not (match := _WEIGHTS.fullmatch("dense+offload" if name == "offload" else name)):
            raise InputError(
                f"Cannot read the weights {name!r}. Write dense, offload, lossless, dfloat11, or "
                "rtn, gptq or awq with their bits, as in gptq4. Any may end in +offload."
            )
        return cls(match[1] or match[2], int(match[3] or 4) if match[2] else None, bool(match[4]))


class Cell(NamedTuple):
    """One system. `labels` has its mode, model, weights, kv and decoding as the file names them.

    In a study of several budgets, its budget's name comes before them.
    """

    labels: dict[str, str]
    model: str | Recipe
    weights: Weights
    kv: str
    procedure: Procedure
    selectors: tuple[str, ...]  # of which the tuning questions choose one
    settings: Settings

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

    def open_task(self, edition: int | None) -> Task:
        return self.settings.open_task(edition=edition, style=self.procedure.style)

    @property
    def name(self) -> str:
        return "/".join([*self.labels.values(), *["verifier"] * self.verifies])
