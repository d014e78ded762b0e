"""From a sweep's file and overrides to its cells."""

import dataclasses
import itertools
import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from calm_jax._store.digests import json_digest
from calm_jax._util.config import Bound, Config, Count, flatten, from_dict, unknown_key
from calm_jax._util.paths import as_path, is_file
from calm_jax._util.yaml_files import read_yaml
from calm_jax.errors import InputError
from calm_jax.models import AutoencoderConfig, CalmConfig
from calm_jax.train.config import (
    EDITION,
    PRESETS,
    TrainConfig,
    autoencoder_preset,
    departures,
    load_config,
    presets,
)
from calm_jax.train.tasks import TASKS

MAX_CELLS = 1000

_SHIPPED = PRESETS / "sweeps"
_KEYS = "model", "autoencoder", "set", "grid"
_TINY = {"model": "tiny-paper-calm", "autoencoder": "tiny-paper-autoencoder"}
_SHARED = "block_size", "latent_size"  # on which a model and its autoencoder must agree
_CONFIG = "config="  # makes the config itself an axis
_BOTH = "both."  # marks a key as being for both

# An axis: the overrides of each of its points, by the point's label.
_Axis = dict[str, list[str]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scoring(Config):
    window: Count | None = None  # the run's own
    samples: Annotated[int, Bound(lambda n: 2 <= n <= 1024, "between 2 and 1024")] = 16
    max_windows: Count | None = None


class RunConfig(NamedTuple):
    config: str
    overrides: tuple[str, ...]
    edition: int = EDITION

    def resolve(self, defaults: dict[str, Any] | None = None) -> TrainConfig:
        return load_config(self.config, self.overrides, defaults=defaults, edition=self.edition)


class SweepCell(NamedTuple):
    labels: dict[str, str]  # by axis
    model: RunConfig
    autoencoder: RunConfig | None  # to train first
    scoring: Scoring

    @property
    def folder(self) -> str:
        """Named after the settings, however they were written and whatever else the grid has."""
        return f"run-{_digest(self.model, self.autoencoder)}"

    @property
    def autoencoder_folder(self) -> str:
        """Cells that ask for the same autoencoder share it."""
        return f"autoencoder-{_digest(self.autoencoder)}"


def _digest(*recipes: RunConfig | None) -> str:
    settings = [departures(recipe.resolve()) for recipe in recipes if recipe]
    return json_digest(settings, 10, sort_keys=True)


def shipped() -> list[str]:
    names = sorted(file.stem for file in _SHIPPED.glob("*.yaml"))
    return names + [f"tiny-{name}" for name in names]


def read_cells(
    name: str,
    overrides: Sequence[str] = (),
    common: Sequence[str] = (),
    autoencoder: AutoencoderConfig | None = None,
    edition: int | None = None,
) -> list[SweepCell]:
    """Every cell, checked.

    Args:
        overrides: One with commas, such as `lr=1e-3,2e-3`, is one more axis.
        common: Overrides for the autoencoders too.
        autoencoder: The config of one that is already trained.
        edition: Of the presets. By default today's.
    """
    sweep = _read(name)
    fixed = _assignments(sweep.get("set") or {}, "set")
    grid = _mapping(sweep.get("grid") or {}, "grid")
    axes = {str(key): _axis(str(key), points) for key, points in grid.items()}
    for override in [*(f"{_BOTH}{change}" for change in common), *overrides]:
        key, _, value = override.partition("=")
        for axis, points in list(axes.items()):
            if any(_same_key(key, change) for point in points.values() for change in point):
                if not _same_key(key, axis):
                    shown = override.removeprefix(_BOTH)
                    raise InputError(f"{shown} clashes with the axis {axis}, which sets that key.")
                del axes[axis]
        if "," in value and not value.startswith("{"):
            axes[key] = _axis(key, [word.strip() for word in value.split(",")])
        else:
            fixed.append(override)
    if not axes:
        raise InputError(f"{name} has no grid. Add an axis, such as lr=1e-3,2e-3.")
    if (count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise InputError(f"The grid has {count:,} cells, and the limit is {MAX_CELLS:,}.")

    def cell(point: tuple[str, ...]) -> SweepCell:
        labels = dict(zip(axes, point, strict=True))
        changes = fixed + [change for axis in axes for change in axes[axis][labels[axis]]]
        try:
            return make_cell(sweep, labels, changes, autoencoder, edition or EDITION)
        except InputError as error:
            where = ", ".join(f"{axis}={label}" for axis, label in labels.items())
            raise InputError(f"At {where}: {error}") from None

    return [cell(point) for point in itertools.product(*axes.values())]


def _read(name: str) -> dict[str, Any]:
    if name in shipped():
        sweep = read_yaml(_SHIPPED / f"{name.removeprefix('tiny-')}.yaml")
        tiny = {**_TINY, **sweep.pop("tiny", {})}
        return sweep | tiny if name.startswith("tiny-") else sweep
    if name in presets():
        return {"model": name}
    if not is_file(path := as_path(name)):
        raise InputError(f"{name} is no file, no preset and no sweep ({', '.join(shipped())}).")
    sweep = read_yaml(path)
    if not (isinstance(sweep.get("model"), str) or {"grid", "set"} & sweep.keys()):
        return {"model": name}  # a training config
    for key in sweep:
        if key not in _KEYS:
            raise unknown_key(str(key), _KEYS)
    configs = {key: str(sweep[key]) for key in ("model", "autoencoder") if key in sweep}
    if "model" not in configs:
        raise InputError(f"{path} must name the config to vary, as in `model: tiny-calm`.")
    return sweep | {k: v if v in presets() else str(path.parent / v) for k, v in configs.items()}


def _mapping(value: Any, name: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise InputError(f"In a sweep, {name} must hold keys and values.")
    return value


def _text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise InputError("A sweep's values are single. Give a point of several keys a name.")
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def _assignments(settings: Any, name: str) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in flatten(_mapping(settings, name)).items()]


def _axis(key: str, points: Any) -> _Axis:
    if isinstance(points, dict) and points:
        return {_text(k): _assignments(v or {}, f"grid.{key}.{k}") for k, v in points.items()}
    if not isinstance(points, list) or not points:
        raise InputError(f"In a sweep, grid.{key} must be a list of values, or named points.")
    return {text: [f"{key}={text}"] for text in map(_text, points)}


def _split(change: str) -> tuple[set[str], str]:
    """Which of "model", "autoencoder" and "eval" an override is for, and the override there."""
    key, equals, value = change.partition("=")
    section, _, rest = key.partition(".")
    if (last := key.rpartition(".")[2]) in _SHARED or key.startswith(_BOTH):
        return {"model", "autoencoder"}, last + equals + value
    if section in ("autoencoder", "eval"):
        return {section}, rest + equals + value
    return {"model"}, change


def _same_key(first: str, second: str) -> bool:
    """An override may give just the end of its key."""
    (ours, one), (theirs, other) = _split(first), _split(second)
    one, other = (f".{change.partition('=')[0]}" for change in (one, other))
    return bool(ours & theirs) and (one.endswith(other) or other.endswith(one))


def make_cell(
    sweep: dict[str, Any],
    labels: dict[str, str],
    changes: list[str],
    given: AutoencoderConfig | None,
    edition: int,
) -> SweepCell:
    def changes_for(target: str) -> tuple[str, ...]:
        return tuple(change for targets, change in map(_split, changes) if target in targets)

    pairs = (change.partition("=")[::2] for change in changes_for("eval"))
    scoring = from_dict(Scoring, {k: None if v == "null" else v for k, v in pairs}, "eval.")
    named = [change.partition("=")[2] for change in changes if change.startswith(_CONFIG)]
    changes = [change for change in changes if not change.startswith(_CONFIG)]
    model = RunConfig([sweep["model"], *named][-1], changes_for("model"), edition)
    autoencoder = None
    config = model.resolve({"vocab_size": given.vocab_size} if given else None)
    frozen = given if isinstance(config.model, CalmConfig) or not named else None
    if isinstance(config.model, CalmConfig) and not given:
        if not (name := sweep.get("autoencoder", autoencoder_preset(model.config))):
            raise InputError("A CALM model needs `autoencoder`, or `autoencoder:` in the sweep.")
        autoencoder = RunConfig(name, changes_for("autoencoder"), edition)
        first = autoencoder.resolve()
        if not isinstance(first.model, AutoencoderConfig):
            raise InputError(f"{name} is not the config of an autoencoder.")
        frozen = first.model
        if frozen.per_token and not config.model.has_logit_head:  # its size may follow K
            size = f"latent_size={frozen.latent_size}"
            model = model._replace(overrides=(*model.overrides, size))
            config = model.resolve()
        _check(frozen, None, first.data.window)
    elif not named and any(_split(change)[0] == {"autoencoder"} for change in changes):
        raise InputError("This sweep has no autoencoder to train, so it takes no autoencoder.KEY.")
    for window in config.data.window, scoring.window or config.data.window:
        _check(config.model, frozen, window)
    return SweepCell(labels, model, autoencoder, scoring)


def _check(model: Any, autoencoder: AutoencoderConfig | None, window: int) -> None:
    TASKS[model.family](model, autoencoder, window, 0, "float32")  # making a task checks it
