"""From a study's file and overrides to its cells."""

import contextlib
import fractions
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from calm_jax._util.config import from_dict, unknown_key
from calm_jax._util.overrides import Overrides, assign, read_overrides
from calm_jax._util.paths import Path, absolute, as_path, is_file
from calm_jax._util.yaml_files import parse_yaml, read_yaml
from calm_jax.answers.banks.verifier import names_function
from calm_jax.answers.tasks.functions import open_function
from calm_jax.answers.tasks.task import TASKS
from calm_jax.cache import CacheFormat
from calm_jax.core.mesh import read_mesh
from calm_jax.errors import InputError
from calm_jax.study.settings import (
    CALIBRATION_QUESTIONS,
    MODES,
    OWN_TEXT,
    SELECTORS,
    Cell,
    Conditions,
    Procedure,
    Recipe,
    Weights,
)
from calm_jax.text.sources import find_sources
from calm_jax.train.config import PRESETS, load_config

MAX_CELLS = 256

_SHIPPED = PRESETS / "studies"
_AXES = "modes", "models", "weights", "kv", "decoding", "selectors"
_FILES = "task", "examples", "template", "grader", "verifier", "calibration", "models", "kv"
_FOLDERS = "verifier", "calibration", "models"  # the keys of those that may also name a folder
_BUILT_IN = {"task": TASKS, "kv": ("exact",), "calibration": (OWN_TEXT,)}
_COMMON = "task", "questions", "tuning_questions", "seed", "tolerance"
_MAX_VALUES = 16
_LABEL = re.compile(r"[^/\x00-\x1f\x7f-\x9f]{1,60}")


class Study(NamedTuple):
    settings: Conditions  # of the first budget
    cells: list[Cell]
    source: dict[str, Any]  # a file with this content gives the same study


def shipped() -> list[str]:
    return sorted(file.stem for file in _SHIPPED.glob("*.yaml"))


def read_study(name: str, *overrides: Overrides) -> Study:
    """Checks all that can be checked without a model."""
    if not is_file(path := _SHIPPED / f"{name}.yaml" if name in shipped() else as_path(name)):
        raise InputError(f"{name} is neither a file nor a study ({', '.join(shipped())}).")
    raw = _with_paths(path, read_yaml(path))
    for case, keys in raw["cases"].items() if isinstance(raw.get("cases"), dict) else ():
        raw["cases"][case] = _with_paths(path, keys) if isinstance(keys, dict) else keys
    for key, value in read_overrides(*overrides, example="attempts=4").items():
        assign(raw, key, value)
    known = [*Conditions().to_dict(), *_AXES]
    for key in (key for key in raw if key not in (*known, "cases")):
        raise unknown_key(str(key), [*known, "cases"])
    budgets = dict(_budgets(raw, known))
    cells: list[Cell] = []
    for label, keys in budgets.items():
        cells += _cells(keys, {"budget": label} if len(budgets) > 1 else {}, len(cells))
    return Study(cells[0].settings, cells, raw)


def _budgets(raw: dict[str, Any], known: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each case with each of its memories and deadlines: a name, and all of its keys."""
    common = {key: value for key, value in raw.items() if key != "cases"}
    if not isinstance(raw.get("cases") or {}, dict):
        raise InputError("cases holds named changes, as in `tight: {memory: 1GiB}`.")
    for case, changes in (_named(raw, "cases", None) if raw.get("cases") else {"": {}}).items():
        if not isinstance(changes := changes or {}, dict):
            raise InputError(f"cases.{case} holds keys, as in `{case}: {{memory: 1GiB}}`.")
        for key in changes:
            if key not in known:
                raise unknown_key(str(key), known)
            if key in _COMMON:
                raise InputError(f"All cases share the key {key}, so move it out of cases.{case}.")
        keys = common | changes
        memories, deadlines = _values(keys, "memory"), _values(keys, "deadline")
        for memory, deadline in itertools.product(memories, deadlines):
            words = case, f"{memory}" * (len(memories) > 1), f"{deadline}s" * (len(deadlines) > 1)
            yield " ".join(filter(None, words)), keys | {"memory": memory, "deadline": deadline}


def _values(raw: dict[str, Any], key: str) -> list[Any]:
    if isinstance(value := raw.get(key), str) and "," in value:
        if key == "memory" and re.search(r"\d,\d[\d.]* ?[a-zA-Z]", value):
            raise InputError(f"memory: {value} may be one size or two. Give each size its unit.")
        if re.fullmatch(r"\d+,\d+", value.strip()):
            one, two = value.replace(",", "."), value.replace(",", ", ")
            raise InputError(f"{key}: {value} may be one value or two. Write {one} or [{two}].")
        value = parse_yaml(f"[{value}]", key)
    if not isinstance(value, list):
        return [value]
    if not 1 <= len(value) <= _MAX_VALUES or not all(
        isinstance(v, str | int | float) for v in value
    ):
        raise InputError(f"`{key}` takes one value, or a list of at most {_MAX_VALUES}.")
    return value


def _cells(raw: dict[str, Any], budget: dict[str, str], earlier: int) -> list[Cell]:
    if type(raw.get("memory")) is int:
        raw["memory"] = str(raw["memory"])
    settings = from_dict(Conditions, {k: v for k, v in raw.items() if k not in _AXES})
    modes = _choices(raw, "modes", list(MODES)[: 1 + bool(settings.deadline)], tuple(MODES))
    selectors = _choices(raw, "selectors", ["majority"], SELECTORS)
    cheap = tuple(selector for selector in selectors if selector != "verifier")
    axes: dict[str, dict[str, Any]] = {
        "mode": {mode: mode for mode in modes},
        "model": {label: _model(label, v) for label, v in _named(raw, "models", None).items()},
        "weights": {w.lower(): Weights.parse(w.lower()) for w in _words(raw, "weights", ["dense"])},
        "kv": _named(raw, "kv", ["exact"]),
        "decoding": {label: _procedure(label, v) for label, v in _decodings(raw).items()},
    }
    groups = [group for group in (cheap, ("verifier",) * ("verifier" in selectors)) if group]
    if (count := earlier + math.prod(map(len, axes.values())) * len(groups)) > MAX_CELLS:
        raise InputError(f"The study reaches {count:,} cells, and the limit is {MAX_CELLS}.")
    cells = []
    for *point, group in itertools.product(*(axis.items() for axis in axes.values()), groups):
        labels, (_, model, weights, kv, procedure) = zip(*point, strict=True)
        named = budget | dict(zip(axes, labels, strict=True))
        chosen = tuple(map(str, group))
        cells.append(Cell(named, model, weights, str(kv), procedure, chosen, settings))
    _check(settings, cells)
    return cells


def _check(settings: Conditions, cells: list[Cell]) -> None:
    has_limits = settings.budget is not None and settings.deadline
    if any(cell.has_deadline for cell in cells) and not has_limits:
        raise InputError(
            "The mode resources needs a budget and a deadline for each question, as in "
            "`memory: 2GiB` and `deadline: 5` (seconds)."
        )
    for kv in {cell.kv for cell in cells}:
        CacheFormat.parse(kv)
    read_mesh(settings.mesh)
    for cell in (cell for cell in cells if cell.procedure.strategy == "search"):
        if cell.procedure.beam >= cell.most_slots:
            raise InputError(
                f"A beam of {cell.procedure.beam} would keep every prefix. It must be less than "
                "the attempts, and than batch_size."
            )
    if any(cell.verifies for cell in cells) != bool(settings.verifier):
        raise InputError("The key `verifier` and the selector verifier go together. Give both.")
    if settings.verifier and names_function(settings.verifier):
        open_function(settings.verifier)
    if any(cell.weights.needs_text for cell in cells):
        if not settings.calibration:
            raise InputError(
                "gptq and awq need `calibration`: text like what the model will read, or "
                f"`{OWN_TEXT}` for further ones of the task."
            )
        if settings.calibration == OWN_TEXT:
            settings.open_task(CALIBRATION_QUESTIONS)
        elif not as_path(settings.calibration).exists():
            find_sources([settings.calibration])
    recipes = [cell.model for cell in cells if isinstance(cell.model, Recipe)]
    settings.open_task(max((recipe.questions for recipe in recipes), default=0))


def _with_paths(file: Path, keys: dict[str, Any]) -> dict[str, Any]:
    return keys | {key: _beside(file, key, keys[key]) for key in _FILES if key in keys}


def _beside(file: Path, key: str, value: Any, depth: int = 3) -> Any:
    """A name that exists beside the study's file is that path, wherever the command runs."""
    if isinstance(value, list | dict) and depth and len(value) <= MAX_CELLS:
        if isinstance(value, list):
            return [_beside(file, key, item, depth - 1) for item in value]
        return {label: _beside(file, key, item, depth - 1) for label, item in value.items()}
    if not isinstance(value, str) or value in _BUILT_IN.get(key, ()):
        return value
    is_function = names_function(value)
    if key == "grader" and not is_function:
        return value
    name, colon, function = value.rpartition(":") if is_function else (value, "", "")
    with contextlib.suppress(OSError, ValueError):  # too long for a path
        path = file.parent / name
        may_be_folder = key in _FOLDERS and not is_function
        if name and (path.exists() if may_be_folder else is_file(path)):
            return f"{absolute(path.parent) / path.name}{colon}{function}"
    return value


def _words(raw: dict[str, Any], key: str, default: list[str] | None) -> list[str]:
    value = raw.get(key, default)
    words = value.split(",") if isinstance(value, str) else value
    if not (words and isinstance(words, list) and all(isinstance(w, str) for w in words)):
        raise InputError(f"A study needs a list of one or more names under `{key}`.")
    return list(dict.fromkeys(word.strip() for word in words))


def _choices(
    raw: dict[str, Any], key: str, default: list[str], known: tuple[str, ...]
) -> list[str]:
    words = list(dict.fromkeys(word.lower() for word in _words(raw, key, default)))
    for word in (word for word in words if word not in known):
        raise InputError(f"{key} takes {', '.join(known)}, and not {word!r}.")
    return words


def _named(raw: dict[str, Any], key: str, default: list[str] | None) -> dict[str, Any]:
    """A list's entries are named after their last parts."""
    if not (raw.get(key) and isinstance(named := raw[key], dict)):
        words = _words(raw, key, default)
        if len(named := {as_path(word).name: word for word in words}) < len(words):
            raise InputError(f"Two entries of {key} end alike. Name each, as in `a: {words[0]}`.")
    for label in (label for label in named if not _LABEL.fullmatch(str(label))):
        raise InputError(f"In {key}, the name {label!r} must be 1 to 60 characters without a /.")
    return {str(label): value for label, value in named.items()}


def _decodings(raw: dict[str, Any]) -> dict[str, Any]:
    given = raw.get("decoding") or {}
    if not isinstance(given, dict):
        raise InputError("decoding holds named settings, as in `warm: {temperature: 0.7}`.")
    keys = Procedure().to_dict()  # any other key without a value names the default settings
    is_single = not any(
        isinstance(v, dict) or (v is None and k not in keys) for k, v in given.items()
    )
    return {"plain": given} if is_single else _named(raw, "decoding", None)


def _procedure(label: str, raw: Any) -> Procedure:
    if isinstance(raw, dict) and re.fullmatch(r"\d+/[1-9]\d*", str(raw.get("temperature"))[:20]):
        raw = raw | {"temperature": float(fractions.Fraction(raw["temperature"]))}
    return from_dict(Procedure, raw or {}, f"decoding.{label}.")


def _model(label: str, raw: Any) -> str | Recipe:
    if isinstance(raw, str):
        return raw
    recipe = from_dict(Recipe, raw, f"models.{label}.")
    kind = load_config(recipe.train, recipe.overrides.split()).model.family
    if kind == "autoencoder" or (kind == "calm") != bool(recipe.autoencoder):
        raise InputError(
            f"models.{label} must train a token model, a block decoder, or CALM with "
            "`autoencoder: CONFIG`."
        )
    if recipe.autoencoder:
        load_config(recipe.autoencoder, recipe.autoencoder_overrides.split())
    return recipe
