"""Frozen dataclasses as configs: their bounds, and their form as plain dictionaries."""

import contextlib
import dataclasses
import difflib
import inspect
import math
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar

from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError


class Bound(NamedTuple):
    holds: Callable[[Any], bool]
    wording: str


Count = Annotated[int, Bound(lambda x: 1 <= x < 2**31, "at least 1 and below 2^31")]
Natural = Annotated[int, Bound(lambda x: 0 <= x < 2**31, "at least 0 and below 2^31")]
Positive = Annotated[float, Bound(lambda x: 0 < x < math.inf, "above 0")]
NonNegative = Annotated[float, Bound(lambda x: 0 <= x < math.inf, "at least 0")]
Fraction = Annotated[float, Bound(lambda x: 0 <= x < 1, "at least 0 and below 1")]


class Field(NamedTuple):
    """A dataclass's field, with its annotation taken apart."""

    name: str
    types: tuple[Any, ...]  # the members of its union, without None
    may_be_none: bool
    notes: tuple[object, ...]  # what `Annotated` adds
    declared: dataclasses.Field[Any]

    @property
    def default(self) -> object:
        factory = self.declared.default_factory
        return self.declared.default if factory is dataclasses.MISSING else factory()

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_keyword(self) -> bool:
        return self.declared.kw_only is True

    @property
    def annotation(self) -> object:
        """Without the notes."""
        members = (*self.types, None) if self.may_be_none else self.types
        return typing.Union[members]  # noqa: UP007 (of any length)

    @property
    def choices(self) -> tuple[str, ...]:
        """Empty unless it is a `Literal`."""
        is_literal = len(self.types) == 1 and typing.get_origin(self.types[0]) is Literal
        return typing.get_args(self.types[0]) if is_literal else ()

    def fault(self, value: Any) -> str | None:
        """Why the field cannot hold `value`."""
        if value is None:
            return None
        if self.choices and value not in self.choices:
            return f"must be one of {', '.join(map(str, self.choices))}, not {reprlib.repr(value)}"
        broken = [note for note in self.notes if isinstance(note, Bound) and not note.holds(value)]
        return f"must be {broken[0].wording}, not {value}" if broken else None


def fields_of(cls: type) -> tuple[Field, ...]:
    """The positional ones, then the class's own, and then those that it inherits."""
    names = [name for owner in cls.__mro__ for name in inspect.get_annotations(owner)]
    fields = []
    for declared in dataclasses.fields(cls):
        members, notes = _taken_apart(declared.type)
        kinds = tuple(member for member in members if member is not types.NoneType)
        fields.append(Field(declared.name, kinds, kinds != members, notes, declared))
    positional = [field for field in fields if not field.is_keyword]
    keywords = [field for field in fields if field.is_keyword]
    return (*positional, *sorted(keywords, key=lambda field: names.index(field.name)))


def _taken_apart(annotation: object) -> tuple[tuple[object, ...], tuple[object, ...]]:
    """The members of a union, and the notes on any of them."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        members, notes = _taken_apart(arguments[0])
        return members, notes + arguments[1:]
    if origin in (typing.Union, types.UnionType):
        parts = [_taken_apart(argument) for argument in arguments]
        return sum((part[0] for part in parts), ()), sum((part[1] for part in parts), ())
    return (annotation,), ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Checks the bounds in its fields' annotations.

    A field with `metadata={"kinds": {name: class}}` holds one of several configs, which a
    dictionary tells apart by the key `kind`.
    """

    kind: ClassVar[str] = ""

    def __post_init__(self) -> None:
        for field in fields_of(type(self)):
            fault = field.fault(getattr(self, field.name))
            if fault:
                raise InputError(f"{self._spelled(field.name)} {fault}.")

    @staticmethod
    def _spelled(name: str) -> str:
        return name

    def to_dict(self) -> JsonObject:
        names = [field.name for field in dataclasses.fields(self) if field.compare]
        values = {name: getattr(self, name) for name in names}
        plain = {k: v.to_dict() if isinstance(v, Config) else v for k, v in values.items()}
        return {"kind": self.kind, **plain} if self.kind else plain


AnyConfig = TypeVar("AnyConfig", bound=Config)


def from_dict(cls: type[AnyConfig], raw: Json, path: str = "") -> AnyConfig:
    """Builds a config from parsed YAML or JSON. Errors name the key by its whole `path`."""
    if not isinstance(raw, Mapping):
        raise InputError(
            f"{path.rstrip('.') or 'A config'} must hold keys and values, not {reprlib.repr(raw)}."
        )
    fields = {field.name: field for field in fields_of(cls) if field.declared.compare}
    values = {}
    for key, value in raw.items():
        if key == "kind" and cls.kind:
            continue
        if key not in fields:
            raise unknown_key(f"{path}{key}", (path + name for name in flatten(cls().to_dict())))
        values[key] = _parse(fields[key], value, f"{path}{key}")
    try:
        return cls(**values)
    except InputError as error:
        raise InputError(f"In {path.rstrip('.') or 'the config'}: {error}") from None


def require_known(keys: Iterable[object], known: Collection[str]) -> None:
    unknown = [key for key in keys if key not in known]
    if unknown:
        raise unknown_key(str(unknown[0]), known)


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt `key`, which suggests the nearest of the dotted `known` ones."""

    def likeness(name: str) -> float:
        last_words = key.rpartition(".")[2].lower(), name.rpartition(".")[2]
        initials = "".join(word[:1] for word in last_words[0].split("_"))  # learning_rate → lr
        same_word = initials == last_words[1] or difflib.SequenceMatcher(None, *last_words).ratio()
        return 3 * same_word + difflib.SequenceMatcher(None, key, name).ratio()

    if key.endswith("backbone.kind"):
        return InputError("This backbone is a plug-in. Install its package, or define its config.")
    known = list(known)
    sections = {name[:i] for name in known for i, c in enumerate(name) if c == "."}
    nearest = max([*known, *sorted(sections)], key=likeness)
    return InputError(f"Unknown config key {key!r}. Did you mean {nearest!r}?")


def flatten(tree: Mapping[str, Json], path: str = "") -> JsonObject:
    """Nested dictionaries as one, with dotted keys."""
    flat = {}
    for key, value in tree.items():
        nested = isinstance(value, Mapping)
        flat.update(flatten(value, f"{path}{key}.") if nested else {f"{path}{key}": value})
    return flat


def _parse(field: Field, value: Json, key: str) -> object:
    if value is None and field.may_be_none:
        return None
    if field.choices:
        return _choice(value, field.choices, key)
    annotation: Any = str if str in field.types else field.types[0]
    kinds = field.declared.metadata.get("kinds")
    if kinds and isinstance(value, Mapping):
        kind = value.get("kind", getattr(field.default, "kind", None))
        if kind != "":  # the built-in backbone has no kind
            remedy = " Any other needs its package installed."
            annotation = kinds[_choice(kind, tuple(kinds), f"{key}.kind", remedy)]
    if issubclass(annotation, Config):
        return from_dict(annotation, value, f"{key}.")
    if annotation in (int, float) and not isinstance(value, bool):
        # YAML 1.1 reads 3e-4 as a string.
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if annotation is float or float(value).is_integer():
                return annotation(float(value))
    elif type(value) is annotation:
        return value
    wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
    raise InputError(f"{key} must be {wanted[annotation]}, not {reprlib.repr(value)}.")


def _choice(value: Json, choices: tuple[str, ...], key: str, remedy: str = "") -> str:
    if value not in choices:
        known = ", ".join(choices) or "the built-in ones"
        raise InputError(f"{key} must be one of {known}, not {reprlib.repr(value)}.{remedy}")
    return value
