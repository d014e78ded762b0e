"""What the workflows return."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Result(dict[str, Any]):
    """What a workflow returns: a dataclass that is also the JSON object which its command prints.

    A field that defaults to None is a key only where it has a value. One that the `repr` leaves
    out is no key.

    >>> @result
    ... class Score(Result):
    ...     perplexity: float
    ...     brier_lm: float | None = None
    >>> score = Score(perplexity=24.8)
    >>> score.perplexity, score["perplexity"], "brier_lm" in score
    (24.8, 24.8, False)
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            is_absent = value is None and field.default is None
            if field.repr and not is_absent:
                self[field.name] = value


Kind = TypeVar("Kind", bound=Result)


@dataclass_transform(
    kw_only_default=True,
    eq_default=False,
    frozen_default=True,
    field_specifiers=(dataclasses.field,),
)
def result(cls: type[Kind]) -> type[Kind]:
    """Declares a subclass of `Result`. It compares as its JSON does."""
    return dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
