"""How a bank of attempts is drawn."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Annotated

from calm_jax._util.config import Bound, Count, Natural, Positive
from calm_jax._util.types import Json, PathLike
from calm_jax.errors import InputError
from calm_jax.settings import common, readers
from calm_jax.settings.base import Help, Settings
from calm_jax.settings.generation import Caching, Loading
from calm_jax.settings.sampling import Distribution, Sampling
from calm_jax.settings.scoring import Verifier
from calm_jax.settings.tasks import Prompting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chatting(Settings):
    """Each of these implies `chat`."""

    system_prompt: Annotated[
        str | None, Help("Goes before the question. Implies `chat`.", "TEXT")
    ] = None
    thinking: Annotated[
        bool | None, Help("Switches a reasoning model's thinking. Implies `chat`.")
    ] = None
    thinking_budget: Annotated[
        Count | None, Help("Close the thinking after so many tokens. Implies `chat`.", "TOKENS")
    ] = None
    chat_arguments: Annotated[
        Mapping[str, Json] | None,
        Help("Further variables for the chat template.", "JSON", readers.json_object),
    ] = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnEngine(Sampling, Caching, Loading):
    agreement_draws: Annotated[
        int,
        Bound(lambda n: 0 <= n <= 1024, "from 0 to 1,024"),
        Help("CALM's further draws for its signal.", "N"),
    ] = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Serving(Settings):
    served_model: Annotated[
        str | None,
        Help("A server's name for the model. Its key is read from OPENAI_API_KEY.", "NAME"),
    ] = None
    request: Annotated[
        Mapping[str, Json] | None,
        Help("Further fields for a server. A null takes one out.", "JSON", readers.json_object),
    ] = dataclasses.field(default=None, repr=False)  # it may hold a key
    timeout: Annotated[Positive, Help("For a request and its whole reply.", "SECONDS")] = 3600
    retries: Annotated[Natural, Help("Of a request that fails.", "N")] = 5


@dataclasses.dataclass(frozen=True)
class Drawing(Prompting, Chatting, OwnEngine, Serving):
    model: Annotated[
        PathLike,
        Help("A model, or an OpenAI-compatible server's …/v1.", "MODEL|URL", is_argument=True),
    ]
    task: Annotated[
        PathLike,
        Help(
            "addition, lookup, multiplication, math-physics, gsm8k, math500, aime24, aime25, "
            "mmlu-pro, hf:OWNER/NAME[/CONFIG][:SPLIT] or a file.",
            "NAME_OR_FILE",
        ),
    ]
    _: dataclasses.KW_ONLY
    attempts: Annotated[Count, Help("At each question.", "N")]
    out: Annotated[PathLike, Help("The bank. One that exists is completed.", "BANK.jsonl")]
    questions: Annotated[
        Count | None, Help("A seeded sample. By default all, or 100 generated ones.", "N")
    ] = None
    shard: common.Shard = (0, 1)
    system: Annotated[
        str | None, Help("Its name in the bank. By default the model's, with its settings.", "NAME")
    ] = None
    verifier: Verifier = None
    max_new_tokens: Annotated[
        Count | None, Help("By default what the task and the model need.", "N")
    ] = None
    stop: common.Stop = ()
    recommended: Annotated[
        bool, Help("Sample as the model's generation_config.json says, unless told otherwise.")
    ] = False
    batch_size: Annotated[Count, Help("Attempts, or requests, at a time.", "N")] = 16
    seed: common.Seed = 0
    task_seed: Annotated[Natural, Help("Chooses the questions, and the examples.", "N")] = 0
    chat: common.Chat = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_served != bool(self.served_model) or (self.request and not self.is_served):
            raise InputError(
                "A server's address and `served_model` go together, as does `request`."
            )
        shared = Distribution.of(self).changed()
        ours = [name for name in OwnEngine.of(self).changed() if name not in shared]
        if self.thinking_budget:
            ours.append("thinking_budget")
        if self.is_served and ours:
            raise InputError(
                f"`{ours[0]}` is for our own engine. Pass a server's own settings with `request`."
            )

    @property
    def is_served(self) -> bool:
        return os.fspath(self.model).startswith(("http://", "https://"))
