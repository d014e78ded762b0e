"""How a task's questions are read, put to a model and graded."""

import dataclasses
from typing import Annotated, Literal

from calm_jax._util.types import PathLike
from calm_jax.settings import common
from calm_jax.settings.base import Help, Settings

Style = Literal["direct", "steps"]
Grader = Annotated[str | None, Help("auto, number, math, choice, exact, or FILE.py:NAME.")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    style: Annotated[Style, Help("Ask for the answer, or for steps to it.")] = "direct"
    shots: Annotated[int | None, Help("Worked examples: 4, or none for a task's file.", "N")] = None
    examples: Annotated[PathLike | None, Help("Take the examples from this task file.", "FILE")] = (
        None
    )
    template: Annotated[
        PathLike | None, Help("A prompt with {question} in it, for the frame.", "FILE")
    ] = None
    columns: common.Columns = None
    grader: Grader = None
    encoding: common.Encoding = "utf-8"
