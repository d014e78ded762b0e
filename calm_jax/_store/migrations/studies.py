"""Studies of the first two releases: where their folders are, and what they can no longer draw."""

from typing import NamedTuple, NoReturn, Self

from calm_jax._store.digests import json_digest
from calm_jax._store.migrations.experiments import FIRST_RECIPES, RELEASE, release_of
from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError


class Origin(NamedTuple):
    """The release that began a study. All of a study's cells must follow the same rules."""

    release: int = RELEASE

    @classmethod
    def of(cls, manifest: JsonObject) -> Self:
        return cls(release_of(manifest))

    @property
    def samples_questions(self) -> bool:
        """Or else it asks a file's first ones."""
        return self.release > 2

    def former_names(self, task: JsonObject, grader: str | None) -> "FormerNames | None":
        return FormerNames(self.release, task, grader) if self.release <= 2 else None

    def require_same_prompts(self, is_chat: bool) -> None:
        if self.release == 1 and is_chat:
            _refuse("a chat model got the same prompts as a plain one")

    def require_same_presets(self, presets: list[str]) -> None:
        changed = [name for name in presets if name in FIRST_RECIPES]
        if self.release == 1 and changed:
            _refuse(f"the preset {changed[0]} was what {FIRST_RECIPES[changed[0]]} is now")

    def require_same_draws(self, counts_blocks: bool, limited_by_bfloat16: bool) -> None:
        """Weights that stay in bfloat16 change how many attempts fit a budget or a deadline."""
        if self.release == 1 and counts_blocks:
            _refuse("a block that matched no other was a plain draw at T = 1")
        if self.release <= 2 and limited_by_bfloat16:
            _refuse("a CPU held bfloat16 weights in float32, at twice the memory")


def _refuse(rule: str) -> NoReturn:
    raise InputError(
        f"This study was begun when {rule}, so a new cell would not compare with its others. "
        "Choose another `out`."
    )


# The keys that the old digests were made of, in their order and with their defaults.
_SETTINGS = {
    "task": None,
    "questions": 100,
    "tuning_questions": 50,
    "shots": None,
    "style": "direct",
    "grader": None,
    "encoding": "utf-8",
    "chat": False,
    "template": None,
    "system_prompt": None,
    "thinking": None,
    "max_new_tokens": None,
    "attempts": 8,
    "max_attempts": 64,
    "batch_size": 64,
    "memory": None,
    "deadline": None,
    "dtype": None,
    "mesh": None,
    "seed": 0,
}
_PROCEDURE = {
    "strategy": "independent",
    "temperature": 1.0,
    "top_k": None,
    "top_p": 1.0,
    "semantic": None,
    "candidates": None,
    "exact": False,
    "batch_size": None,
    "certainty": 0.95,
    "beam": 2,
    "step": 4,
}
_RECIPE = {
    "train": "",
    "overrides": "",
    "autoencoder": None,
    "autoencoder_overrides": "",
    "questions": 5000,
    "vocab_size": 2048,
}
_CACHE = {"bits": (), "layout": "kivi", "window": 32}
_SECOND_SETTINGS = "template", "system_prompt", "thinking"  # which counted only where given
_SECOND_PROCEDURE = "min_p", "max_new_tokens", "style", "thinking_budget", "random_neighbours"


class FormerNames:
    """From today's identities to the digests in old folders' names, which came from `repr`s.

    A key that those releases lacked goes into the digest too, which then matches no folder.
    """

    def __init__(self, release: int, task: JsonObject, grader: str | None) -> None:
        self._release = release
        self._grader = grader
        self._task = _digest(_task_repr(task))

    def cell(self, identity: JsonObject) -> str:
        settings = _SETTINGS | identity["settings"] | {"task": self._task, "grader": self._grader}
        unused = ["attempts"] if identity["has_deadline"] else ["max_attempts", "deadline"]
        unused += [key for key in _SECOND_SETTINGS if settings[key] is None]
        shared = {key: value for key, value in settings.items() if key not in unused}

        procedure, weights = dict(identity["procedure"]), identity["weights"]
        by_token = procedure.pop("by_token", False)
        second = {key: procedure.pop(key) for key in _SECOND_PROCEDURE if key in procedure}
        choices = [
            _repr("CacheFormat", _CACHE | identity["kv"]),
            [weights.get("method"), weights.get("bits"), identity["offload"]],
            _repr("Procedure", _PROCEDURE | procedure),
            identity["selectors"],
        ]
        if by_token:
            choices.append("by token")
        if second:
            choices.append(second)
        functions = identity["verifier"], identity["grader"]
        return _digest(identity["name"], shared, *functions, self.weights(weights), choices)

    def weights(self, identity: JsonObject) -> str:
        text: Json = False
        if "seed" in identity:
            text = [self._task if "task" in identity else identity["calibration"], identity["seed"]]
        method, bits, dtype = (identity.get(key) for key in ("method", "bits", "dtype"))
        return _digest(self.model(identity["model"]), method, bits, text, dtype)

    def model(self, identity: JsonObject) -> str:
        if "files" in identity:
            return _digest(identity["files"])
        recipe = _repr("Recipe", _RECIPE | identity["recipe"])
        configs = [self._preset(name) for name in identity["configs"]]
        return _digest(recipe, configs, self._task, identity["seed"], identity["dtype"])

    def _preset(self, name: str) -> str:
        for first, today in FIRST_RECIPES.items():
            if name == today:
                return first if self._release == 1 else f"{first}-v1"
        return name


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _task_repr(task: JsonObject) -> str:
    lists = {
        key: tuple(_Verbatim(_repr("Question", question)) for question in task[key])
        for key in ("questions", "examples")
    }
    return _repr("Task", task | lists)


def _repr(name: str, fields: JsonObject) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in fields.items())})"


def _digest(*parts: Json) -> str:
    return json_digest(parts, 10)
