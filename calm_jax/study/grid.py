"""From a study's file and overrides to its cells."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from calm_jax._util.config import from_dict, require_known
from calm_jax._util.overrides import Overrides, assign, read_overrides, values_of
from calm_jax._util.paths import Path, absolute, as_path, is_file
from calm_jax._util.types import Json, JsonObject
from calm_jax._util.yaml_files import read_yaml
from calm_jax.answers.banks.verifier import names_function
from calm_jax.answers.tasks.functions import open_function
from calm_jax.answers.tasks.task import TASKS
from calm_jax.cache import CacheFormat
from calm_jax.core.mesh import read_mesh
from calm_jax.errors import InputError
from calm_jax.experiments.grid import Labels, combinations
from calm_jax.settings.readers import fraction
from calm_jax.study.settings import (
    CALIBRATION_QUESTIONS,
    MODES,
    OWN_TEXT,
    PRUNING_KEYS,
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
_KEYS = [*Conditions().to_dict(), *_AXES]
_FILES = "task", "examples", "template", "grader", "verifier", "calibration", "models", "kv"
_FOLDERS = "verifier", "calibration", "models"  # the keys of those that may also name a folder
_BUILT_IN = {"task": TASKS, "kv": ("exact",), "calibration": (OWN_TEXT,)}
_COMMON = "task", "questions", "tuning_questions", "seed", "tolerance"
_MAX_VALUES = 16
_LABEL = re.compile(r"[^/\x00-\x1f\x7f-\x9f]{1,60}")


class Study(NamedTuple):
    settings: Conditions  # of the first budget
    cells: list[Cell]
    source: JsonObject  # a file with this content gives the same study


def shipped() -> list[str]:
    return sorted(file.stem for file in _SHIPPED.glob("*.yaml"))


def read_study(name: str, *overrides: Overrides) -> Study:
    """Checks all that can be checked without a model."""
    raw = _read(name)
    for key, value in read_overrides(*overrides, example="attempts=4").items():
        assign(raw, key, value)
    require_known(raw, [*_KEYS, "cases"])
    budgets = dict(_budgets(raw))
    cells: list[Cell] = []
    for label, keys in budgets.items():
        cells += _cells(keys, {"budget": label} if len(budgets) > 1 else {}, len(cells))
    return Study(cells[0].settings, cells, raw)


def _read(name: str) -> JsonObject:
    path = _SHIPPED / f"{name}.yaml" if name in shipped() else as_path(name)
    if not is_file(path):
        raise InputError(f"{name} is neither a file nor a study ({', '.join(shipped())}).")
    raw = _with_paths(path, read_yaml(path))
    if isinstance(raw.get("cases"), dict):
        for case, keys in raw["cases"].items():
            raw["cases"][case] = _with_paths(path, keys) if isinstance(keys, dict) else keys
    return raw


def _budgets(raw: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Each case with each of its memories and deadlines: a name, and all of its keys."""
    common = {key: value for key, value in raw.items() if key != "cases"}
    for case, changes in _cases(raw).items():
        keys = common | changes
        memories = _values(keys, "memory")
        deadlines = _values(keys, "deadline")
        for memory, deadline in itertools.product(memories, deadlines):
            words = [case] if case else []
            if len(memories) > 1:
                words.append(str(memory))
            if len(deadlines) > 1:
                words.append(f"{deadline}s")
            yield " ".join(words), keys | {"memory": memory, "deadline": deadline}


def _cases(raw: JsonObject) -> dict[str, JsonObject]:
    if not raw.get("cases"):
        return {"": {}}
    if not isinstance(raw["cases"], dict):
        raise InputError("cases holds named changes, as in `tight: {memory: 1GiB}`.")
    cases = {case: changes or {} for case, changes in _named(raw, "cases", None).items()}
    for case, changes in cases.items():
        if not isinstance(changes, dict):
            raise InputError(f"cases.{case} holds keys, as in `{case}: {{memory: 1GiB}}`.")
        require_known(changes, _KEYS)
        shared = [key for key in changes if key in _COMMON]
        if shared:
            raise InputError(
                f"All cases share the key {shared[0]}, so move it out of cases.{case}."
            )
    return cases


def _values(raw: JsonObject, key: str) -> list[Json]:
    value = raw.get(key)
    if isinstance(value, str):
        _require_unambiguous(key, value)
    values = values_of(key, value)
    are_single = all(isinstance(one, str | int | float) for one in values)
    if values != [value] and not (are_single and 1 <= len(values) <= _MAX_VALUES):
        raise InputError(f"`{key}` takes one value, or a list of at most {_MAX_VALUES}.")
    return values


def _require_unambiguous(key: str, value: str) -> None:
    """A comma may also stand inside a number."""
    if key == "memory" and re.search(r"\d,\d[\d.]* ?[a-zA-Z]", value):
        raise InputError(f"memory: {value} may be one size or two. Give each size its unit.")
    if re.fullmatch(r"\d+,\d+", value.strip()):
        one, two = value.replace(",", "."), value.replace(",", ", ")
        raise InputError(f"{key}: {value} may be one value or two. Write {one} or [{two}].")


def _cells(raw: JsonObject, budget: Labels, earlier: int) -> list[Cell]:
    if type(raw.get("memory")) is int:
        raw["memory"] = str(raw["memory"])
    settings = from_dict(Conditions, {k: v for k, v in raw.items() if k not in _AXES})
    modes = _choices(raw, "modes", list(MODES) if settings.deadline else ["attempts"], tuple(MODES))
    selectors = _selector_groups(_choices(raw, "selectors", ["majority"], SELECTORS))
    models = {label: _model(label, value) for label, value in _named(raw, "models", None).items()}
    weights = {w.lower(): Weights.parse(w.lower()) for w in _words(raw, "weights", ["dense"])}
    caches = _named(raw, "kv", ["exact"])
    procedures = {label: _procedure(label, value) for label, value in _decodings(raw).items()}
    axes: dict[str, Collection[str]] = {
        "mode": modes,
        "model": models,
        "weights": weights,
        "kv": caches,
        "decoding": procedures,
        "selectors": selectors,
    }
    cells = [
        Cell(
            labels=budget | {axis: point[axis] for axis in axes if axis != "selectors"},
            model=models[point["model"]],
            weights=weights[point["weights"]],
            kv=str(caches[point["kv"]]),
            procedure=procedures[point["decoding"]],
            selectors=selectors[point["selectors"]],
            settings=settings,
        )
        for point in combinations(axes, MAX_CELLS, earlier)
    ]
    _check(settings, cells)
    return cells


def _selector_groups(selectors: list[str]) -> dict[str, tuple[str, ...]]:
    """A verifier costs time and memory, so it gets cells of its own."""
    groups = {
        "free": tuple(selector for selector in selectors if selector != "verifier"),
        "verifier": tuple(selector for selector in selectors if selector == "verifier"),
    }
    return {name: group for name, group in groups.items() if group}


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
    for cell in cells:
        _require_something_to_prune(cell)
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


def _require_something_to_prune(cell: Cell) -> None:
    procedure = cell.procedure
    if procedure.strategy == "search" and procedure.beam >= cell.most_slots:
        raise InputError(
            f"A beam of {procedure.beam} would keep every prefix. It must be less than the "
            "attempts, and than batch_size."
        )
    idle = [key for key in PRUNING_KEYS if key in procedure.changed()]
    if idle and procedure.strategy != "prune":
        raise InputError(f"A decoding with {idle[0]} needs `strategy: prune`.")
    cell.require_room_to_prune(procedure.max_new_tokens or cell.settings.max_new_tokens)
    warms_up = procedure.strategy == "prune" and procedure.threshold_from == "first"
    if warms_up and procedure.warmup >= cell.most_attempts:
        raise InputError(
            f"A warmup of {procedure.warmup} would spare all {cell.most_attempts} attempts. Lower "
            "it, or allow more attempts."
        )


def _with_paths(file: Path, keys: JsonObject) -> JsonObject:
    return keys | {key: _beside(file, key, keys[key]) for key in _FILES if key in keys}


def _beside(file: Path, key: str, value: Json, depth: int = 3) -> Json:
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


def _words(raw: JsonObject, key: str, default: list[str] | None) -> list[str]:
    value = raw.get(key, default)
    words = value.split(",") if isinstance(value, str) else value
    if not (words and isinstance(words, list) and all(isinstance(w, str) for w in words)):
        raise InputError(f"A study needs a list of one or more names under `{key}`.")
    return list(dict.fromkeys(word.strip() for word in words))


def _choices(raw: JsonObject, key: str, default: list[str], known: tuple[str, ...]) -> list[str]:
    words = list(dict.fromkeys(word.lower() for word in _words(raw, key, default)))
    unknown = [word for word in words if word not in known]
    if unknown:
        raise InputError(f"{key} takes {', '.join(known)}, and not {unknown[0]!r}.")
    return words


def _named(raw: JsonObject, key: str, default: list[str] | None) -> JsonObject:
    """A list's entries are named after their last parts."""
    named = raw.get(key)
    if not (named and isinstance(named, dict)):
        words = _words(raw, key, default)
        named = {as_path(word).name: word for word in words}
        if len(named) < len(words):
            raise InputError(f"Two entries of {key} end alike. Name each, as in `a: {words[0]}`.")
    unfit = [label for label in named if not _LABEL.fullmatch(str(label))]
    if unfit:
        raise InputError(f"In {key}, the name {unfit[0]!r} must be 1 to 60 characters without a /.")
    return {str(label): value for label, value in named.items()}


def _decodings(raw: JsonObject) -> JsonObject:
    given = raw.get("decoding") or {}
    if not isinstance(given, dict):
        raise InputError("decoding holds named settings, as in `warm: {temperature: 0.7}`.")
    keys = Procedure().to_dict()  # any other key without a value names the default settings
    is_single = not any(
        isinstance(v, dict) or (v is None and k not in keys) for k, v in given.items()
    )
    return {"plain": given} if is_single else _named(raw, "decoding", None)


def _procedure(label: str, raw: Json) -> Procedure:
    if isinstance(raw, dict) and isinstance(raw.get("temperature"), str):
        with contextlib.suppress(ValueError):  # `from_dict` then says what is wrong
            raw = raw | {"temperature": fraction(raw["temperature"])}
    return from_dict(Procedure, raw or {}, f"decoding.{label}.")


def _model(label: str, raw: Json) -> str | Recipe:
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
