"""Makes a command's flags from its settings, and spells the library's parameters as flags."""

import enum
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any

import typer

from calm_jax._util.config import Field, fields_of
from calm_jax.errors import InputError
from calm_jax.settings.base import Settings, help_of

_PARAMETER = re.compile(r"`([a-z_]+)(?:=([^`]+))?`")
_KEYWORD = inspect.Parameter.KEYWORD_ONLY

_flags: set[str] = set()  # of the running command


class _Switch(enum.StrEnum):
    """For a setting that may be true, false or left alone."""

    on = "on"
    off = "off"


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` a flag for each field of each parameter that is a group of `Settings`."""
    own = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in own if _is_group(p.annotation)}
    flags = {_flag(field.name) for group in groups.values() for field in _flagged(group)}

    @functools.wraps(command)
    def run(_context: typer.Context, **typed: Any) -> None:
        others = {p.name: typed[p.name] for p in own if p.name not in groups}
        settings = {name: _read(group, typed, _context) for name, group in groups.items()}
        command(**others, **settings)

    parameters = [inspect.Parameter("_context", _KEYWORD, annotation=typer.Context)]
    for parameter in own:
        if parameter.name in groups:
            parameters += [_parameter(field, flags) for field in _flagged(parameter.annotation)]
        else:
            parameters.append(parameter.replace(kind=_KEYWORD))
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _is_group(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Settings)


def _flagged(group: type[Settings]) -> list[Field]:
    return [field for field in fields_of(group) if help_of(field).has_flag]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _typed_as(field: Field) -> Any:
    """The type that typer reads. What it has no type for is text."""
    help = help_of(field)
    if help.repeats:
        return list[str]
    if help.read:
        return str
    if field.types == (bool,) and field.may_be_none:
        return _Switch
    if field.choices or field.types in [(bool,), (int,), (float,)]:
        return field.types[0]
    return str


def _parameter(field: Field, flags: Collection[str]) -> inspect.Parameter:
    help, kind = help_of(field), _typed_as(field)
    text = _spelled(help.text, flags)
    if help.is_argument:
        declared = typer.Argument(metavar=help.metavar, help=text, show_default=False)
    else:
        is_negated = field.default is True
        name = _flag(field.name) + (f"/{_flag(f'no_{field.name}')}" if is_negated else "")
        declared = typer.Option(name, metavar=help.metavar, help=text, case_sensitive=False)

    default: object = field.default
    if field.is_required:
        default = inspect.Parameter.empty
    elif not isinstance(default, str | int | float) or help.repeats:
        default = None
    return inspect.Parameter(
        field.name, _KEYWORD, default=default, annotation=Annotated[kind, declared]
    )


def _read(group: type[Settings], typed: dict[str, Any], context: typer.Context) -> Settings:
    """With only the settings that were typed, so that the group knows which those are."""
    given = {}
    for field in _flagged(group):
        source = context.get_parameter_source(field.name)
        if source and source.name != "DEFAULT":
            given[field.name] = _value(field, typed[field.name])
    return group(**given)


def _value(field: Field, typed: object) -> object:
    if isinstance(typed, _Switch):
        return typed == _Switch.on
    read = help_of(field).read
    try:
        return read(typed) if read else typed
    except ValueError as error:
        raise InputError(f"{_flag(field.name)} {error}.") from None


def use_flags_of(command: Any) -> None:
    _flags.clear()
    _flags.update(_options(command))


def spelled(message: str) -> str:
    """A name that is no flag of the running command stays as it is, like a config's key."""
    return _spelled(message, _flags)


def _spelled(message: str, flags: Collection[str]) -> str:
    def spell(found: re.Match[str]) -> str:
        flag = _flag(found[1])
        return f"{flag} {found[2] or ''}".rstrip() if flag in flags else found[0]

    return _PARAMETER.sub(spell, message)


def _options(command: Any) -> Iterator[str]:
    for parameter in command.params:
        yield from parameter.opts
    for inner in getattr(command, "commands", {}).values():
        yield from _options(inner)
