"""From one frozen dataclass to a function's keywords, a command's flags and a stored identity."""

import dataclasses
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Self, TypeVar

from calm_jax._util.config import Config, Field, fields_of


class Help(NamedTuple):
    """What a setting means, for the docstring and for the command alike, and how its flag is read.

    Attributes:
        text: It names other settings in backticks, which the command line spells as flags.
        metavar: Stands for the flag's value in the command's help.
        read: Turns what was typed into the value. Numbers, switches and choices need none.
        repeats: Whether the flag may be repeated. `read` then gets the list.
        is_argument: Whether the command takes it by its place.
        has_flag: False for what only Python can give.
    """

    text: str
    metavar: str | None = None
    read: Callable[[Any], object] | None = None
    repeats: bool = False
    is_argument: bool = False
    has_flag: bool = True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Config):
    """A group of settings, each annotated with its `Help`. Larger groups inherit from smaller."""

    def __new__(cls, *_: object, **keywords: object) -> Self:
        settings = super().__new__(cls)
        object.__setattr__(settings, "_named", tuple(keywords))
        return settings

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in fields_of(type(self)):
            value = getattr(self, field.name)
            if field.types == (float,) and value is not None:  # so that 0 and 0.0 are one identity
                object.__setattr__(self, field.name, float(value))

    @staticmethod
    def _spelled(name: str) -> str:
        return f"`{name}`"

    @classmethod
    def of(cls, larger: object) -> Self:
        """This group's part of a larger one."""
        names = [field.name for field in fields_of(cls) if hasattr(larger, field.name)]
        return cls(**{name: getattr(larger, name) for name in names})

    def keywords(self) -> dict[str, Any]:
        """The settings that the caller named, even where they are the default."""
        return {name: getattr(self, name) for name in vars(self)["_named"]}

    def changed(self) -> dict[str, Any]:
        """The settings that differ from their defaults. As an identity, it outlasts new ones."""
        fields = fields_of(type(self))
        values = {field.name: getattr(self, field.name) for field in fields}
        return {f.name: values[f.name] for f in fields if values[f.name] != f.default}


def help_of(field: Field) -> Help:
    [found] = (note for note in field.notes if isinstance(note, Help))
    return found


Parameters = ParamSpec("Parameters")
Group = TypeVar("Group", bound=Settings)
Outcome = TypeVar("Outcome")


def called_with(
    group: Callable[Parameters, Group],
) -> Callable[[Callable[[Group], Outcome]], Callable[Parameters, Outcome]]:
    """Lets a function of one group of settings be called with that group's fields.

    An editor and mypy see those fields as its parameters. None stands for a field's default.
    """
    assert isinstance(group, type)
    fields = fields_of(group)
    optional = {field.name for field in fields if not field.is_required}

    def decorate(function: Callable[[Group], Outcome]) -> Callable[Parameters, Outcome]:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Outcome:
            given = {k: v for k, v in keywords.items() if v is not None or k not in optional}
            return function(group(*arguments, **given))

        vars(call)["__signature__"] = _signature(fields, function)
        call.__doc__ = _with_arguments(inspect.getdoc(function) or "", fields)
        return call

    return decorate


Function = TypeVar("Function", bound=Callable[..., object])


def documented_by(group: type[Settings]) -> Callable[[Function], Function]:
    """For a function that takes further keywords, and so spells out the fields of `group`."""

    def decorate(function: Function) -> Function:
        function.__doc__ = _with_arguments(inspect.getdoc(function) or "", fields_of(group))
        return function

    return decorate


def _signature(fields: tuple[Field, ...], function: Callable[..., object]) -> inspect.Signature:
    parameters = [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY
            if field.is_keyword
            else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=inspect.Parameter.empty if field.is_required else field.default,
            annotation=field.annotation,
        )
        for field in fields
    ]
    return inspect.signature(function).replace(parameters=parameters)


def _with_arguments(docstring: str, fields: tuple[Field, ...]) -> str:
    wrapper = textwrap.TextWrapper(96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    lines = [wrapper.fill(f"{field.name}: {help_of(field).text}") for field in fields]
    summary, *sections = re.split(r"\n\n(?=\w+:\n)", docstring)
    return "\n\n".join([summary, "\n".join(["Args:", *lines]), *sections])
