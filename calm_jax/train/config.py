"""The config of a training run: presets, YAML files and overrides."""

import dataclasses
from collections.abc import Mapping
from typing import Annotated, Literal

import jax

from calm_jax._util.config import (
    Bound,
    Config,
    Count,
    Fraction,
    Natural,
    flatten,
    from_dict,
    unknown_key,
)
from calm_jax._util.overrides import Changes, Overrides, assign, read_overrides
from calm_jax._util.paths import Path, as_path, is_file
from calm_jax._util.types import Json, JsonObject
from calm_jax._util.yaml_files import read_yaml
from calm_jax.errors import InputError
from calm_jax.heads import HEADS
from calm_jax.heads.logit import LogitHeadConfig
from calm_jax.models import (
    MODELS,
    AnyModelConfig,
    AutoencoderConfig,
    BlockTransformerConfig,
    CalmConfig,
    TransformerConfig,
)
from calm_jax.models.convert import converts
from calm_jax.train.optimizer import OptimizerConfig

PRESETS = Path(__file__).parent.parent / "configs"

# Presets that take what the tiny ones refuse, such as K = 1.
_MORE_GENERAL = {"tiny-calm": "tiny-flow-calm", "tiny-autoencoder": "tiny-flow-autoencoder"}
_CONVERTING = "convert-block", "convert-calm"  # they have no backbone of their own


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    window: Count = 8192  # tokens
    batch_size: Count = 256  # windows, over all devices

    @property
    def tokens(self) -> int:
        """In one step."""
        return self.batch_size * self.window


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherConfig(Config):
    """How a run learns from its teacher, if it is given one."""

    temperature: Annotated[float, Bound(lambda x: 0.01 <= x <= 100, "between 0.01 and 100")] = 1.0
    # Its share of the loss. The data has the rest.
    weight: Annotated[float, Bound(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 1.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Config):
    """All that decides a training run. `preset` makes one, and the defaults are CALM-M's."""

    model: AnyModelConfig = dataclasses.field(default=CalmConfig(), metadata={"kinds": MODELS})
    data: DataConfig = dataclasses.field(default=DataConfig())
    optimizer: OptimizerConfig = dataclasses.field(default=OptimizerConfig())
    teacher: TeacherConfig = dataclasses.field(default=TeacherConfig())
    freeze: str = ""  # parameters whose names match stay as they are
    steps: Count = 250_000
    log_every: Count = 10
    checkpoint_every: Count = 1000
    keep_last: Count = 3  # checkpoints
    keep_every: Count | None = None  # checkpoints at multiples of this step stay for good
    valid_every: Count | None = None
    valid_windows: Count = 256  # of each corpus
    valid_samples: Annotated[int, Bound(lambda n: n >= 2, "at least 2")] = 2
    valid_prompt: str = ""
    max_skipped_steps: Natural = 0  # whose loss or gradient is not finite
    min_reconstruction: Fraction = 0.8  # of the data's tokens, by the autoencoder of a new CALM run
    accumulate: Count = 1  # parts of a batch, run one after another
    remat: bool | None = None  # compute activations again; by default if they would not fit
    seed: Natural = 0
    dtype: Literal["float32", "bfloat16"] | None = None  # by platform

    def __post_init__(self) -> None:
        """A logit head's temperature follows from the run, whatever `init` or a file had."""
        super().__post_init__()
        if isinstance(self.model, CalmConfig) and isinstance(self.model.head, LogitHeadConfig):
            temperature = self.teacher.temperature if self.head_takes_temperature else 1.0
            head = dataclasses.replace(self.model.head, temperature=temperature)
            object.__setattr__(self, "model", dataclasses.replace(self.model, head=head))

    @property
    def head_takes_temperature(self) -> bool:
        """Whether it learns at 1, and sharpens its own logits by `teacher.temperature`.

        A small student of sharpened targets would hedge between the tokens that they may favour.
        """
        head = self.model.head if isinstance(self.model, CalmConfig) else None
        return isinstance(head, LogitHeadConfig) and head.in_order

    def step_key(self, step: int | jax.Array) -> jax.Array:
        """The key of the loss's draws, once `step` steps are done."""
        return jax.random.fold_in(jax.random.split(jax.random.key(self.seed))[1], step)

    def is_due(self, step: int, every: int | None) -> bool:
        """Whatever happens every so many steps also happens at the last."""
        return every is not None and (step % every == 0 or step == self.steps)


def presets() -> list[str]:
    return sorted(file.stem for file in PRESETS.glob("*.yaml"))


def autoencoder_preset(name: str) -> str | None:
    """The one that a CALM preset is made for."""
    partner = name.replace("-calm", "-autoencoder")
    return partner if partner != name and name in presets() and partner in presets() else None


def kind_of(name: str) -> str | None:
    """The kind of model that a preset or a file names, if it does."""
    model = _read(name).get("model")
    return model.get("kind") if isinstance(model, dict) else None


def preset_of(name: str) -> str | None:
    """The preset that `name` is, or that the file `name` extends."""
    return name if name in presets() else _read_file(name).get("base")


def load_config(
    name: str,
    overrides: Overrides = (),
    *,
    defaults: Mapping[str, object] | None = None,
    init: AnyModelConfig | None = None,
    autoencoder: AutoencoderConfig | None = None,
) -> TrainConfig:
    """A preset or a YAML file, then its overrides.

    Args:
        defaults: For keys of the model that the config leaves out.
        init: The config of a model to start from. It takes the place of a preset's model, or of
            its backbone alone if the model is converted.
        autoencoder: The config of the one that a CALM model will be given.
    """
    changes = read_overrides(overrides)
    if preset_of(name) in _CONVERTING and not isinstance(init, TransformerConfig):
        raise InputError(f"{name} converts a token model. Give one as `init`.")

    def resolve(name: str) -> TrainConfig:
        before = _read(name, init)
        _refuse_models_as_keys({**before, **changes})
        raw = _keeping_code_size(before, _overridden(before, changes), changes, autoencoder)
        config = from_dict(TrainConfig, _merge({"model": defaults or {}}, raw))
        if isinstance(config.model, CalmConfig):
            config.model.check_head(autoencoder)
        return config

    try:
        config = resolve(name)
    except InputError as error:
        other = _MORE_GENERAL.get(name, name)
        try:
            resolve(other)
        except InputError:
            raise error from None
        raise InputError(f"{error} These settings do fit the preset {other}.") from None
    if "optimizer.decay_until" in given_keys(name, changes, config):
        return config
    return decaying_to_the_end(config)


def _keeping_code_size(
    before: JsonObject,
    raw: JsonObject,
    changes: Changes,
    autoencoder: AutoencoderConfig | None,
) -> JsonObject:
    """Where each token has a code of its own, the latent grows with K unless its size is given."""
    old, new = flatten(before), flatten(raw)
    given = {key.removeprefix("model.") for key in changes}
    if "block_size" not in given or "latent_size" in given:
        return raw
    if autoencoder and autoencoder.per_token and new.get("model.kind") == CalmConfig.kind:
        return _merge(raw, {"model": {"latent_size": autoencoder.latent_size}})
    head = HEADS.get(str(new.get("model.head.kind")))
    if not (new.get("model.per_token") or (head and head.trains_on_tokens)):
        return raw
    sizes = {
        "block_size": old.get("model.block_size", AutoencoderConfig.block_size),
        "latent_size": old.get("model.latent_size", AutoencoderConfig.latent_size),
    }
    usual = from_dict(AutoencoderConfig, sizes, "model.")
    wanted = from_dict(AutoencoderConfig, {"block_size": new["model.block_size"]}, "model.")
    latent_size = wanted.block_size * usual.latent_size // usual.block_size
    return _merge(raw, {"model": {"latent_size": latent_size}})


def decaying_to_the_end(config: TrainConfig) -> TrainConfig:
    """A run that outlasts its decay would spend the rest of its steps at the lowest rate."""
    if config.steps <= (config.optimizer.decay_until or config.steps):
        return config
    optimizer = dataclasses.replace(config.optimizer, decay_until=config.steps)
    return dataclasses.replace(config, optimizer=optimizer)


def given_keys(name: str, changes: Changes, config: TrainConfig) -> set[str]:
    """Those that the user wrote, in a file or as overrides, and that do not come from a preset."""
    return set(flatten(_overridden(_merge(_kinds(config.to_dict()), _own_keys(name)), changes)))


def laid_over(config: TrainConfig, name: str, changes: Changes) -> TrainConfig:
    """`config`, changed by the `given_keys` alone."""
    return from_dict(TrainConfig, _overridden(_merge(config.to_dict(), _own_keys(name)), changes))


def _own_keys(name: str) -> JsonObject:
    if name in presets():
        return {}
    return {key: value for key, value in _read_file(name).items() if key != "base"}


def _overridden(raw: JsonObject, changes: Changes) -> JsonObject:
    head_keys = set[str]()
    for key, value in changes.items():
        change: JsonObject = {}
        assign(change, _full_key(key, raw), value)
        raw = _merge(raw, change)
        head_keys |= {name for name in flatten(change) if name.startswith("model.head.")}
    if "model.head.temperature" in head_keys and raw["model"]["head"].get("kind") == "logit":
        raise InputError("A head's temperature comes from its teacher. Set teacher.temperature.")
    dropped = sorted(head_keys - flatten(raw).keys())
    if dropped:
        raise InputError(f"The head that a later override chooses has no {dropped[0]}.")
    return raw


def _read_file(name: str) -> JsonObject:
    path = PRESETS / f"{name}.yaml" if name in presets() else as_path(name)
    if not is_file(path):
        raise InputError(f"{name} is neither a file nor a preset ({', '.join(presets())}).")
    raw = read_yaml(path)
    if raw.get("base") not in (None, *presets()):
        raise InputError(f"In {path}, base must be a preset: {', '.join(presets())}.")
    return raw


def _read(name: str, init: AnyModelConfig | None = None) -> JsonObject:
    raw = _read_file(name)
    base = raw.pop("base", None)
    if base:
        raw = _merge(_read(base, None if name in presets() else init), raw)
    return raw if init is None else _starting_from(init, name, raw)


def _refuse_models_as_keys(keys: Mapping[str, object]) -> None:
    for key in "init", "teacher", "autoencoder":
        if isinstance(keys.get(key), str):
            raise InputError(f"A config names no {key} model. Give {keys[key]} as `{key}`.")


def _starting_from(init: AnyModelConfig, name: str, raw: JsonObject) -> JsonObject:
    """`init` overrules a preset, and a user's file overrules `init`."""
    own = raw.get("model")
    kind = own.get("kind") if isinstance(own, dict) else None
    if converts(init, kind):
        given = {"model": _kept_in_conversion(init, name, kind)}
        return _merge(raw, given) if name in presets() else _merge(given, raw)
    if kind not in (None, init.kind, init.family):
        raise InputError(
            f"{name} trains a model of kind {kind}, and `init` is of kind {init.kind}. "
            "The preset finetune suits any."
        )
    # What was imported never saw documents end, and is taught to.
    start = {k: "documents" if k == "packing" else v for k, v in init.to_dict().items()}
    return raw | {"model": start} if name in presets() else _merge({"model": start}, raw)


def _kept_in_conversion(init: TransformerConfig, name: str, kind: str | None) -> JsonObject:
    """The whole output matrix needs a decoder, or a head's table, of the backbone's width."""
    kept: JsonObject = {"backbone": init.backbone.to_dict(), "tied": init.tied}
    if kind == BlockTransformerConfig.kind:
        kept["decoder_width"] = None
    if name == "convert-calm":
        kept["head"] = {"kind": "logit", "rank": init.backbone.width}
    return kept


def _merge(under: Json, over: Json) -> Json:
    if not (isinstance(under, Mapping) and isinstance(over, Mapping)):
        return over
    kind = over.get("kind")
    if kind != under.get("kind") and isinstance(kind, str) and kind in HEADS:
        shared = {field.name for field in dataclasses.fields(HEADS[kind])}
        under = {key: value for key, value in under.items() if key in shared}
    return {**under, **{key: _merge(under.get(key), value) for key, value in over.items()}}


def _kinds(raw: Mapping[str, Json]) -> JsonObject:
    """Only the keys that decide which other keys there are."""
    nested = {key: _kinds(value) for key, value in raw.items() if isinstance(value, Mapping)}
    return {k: v for k, v in nested.items() if v} | {k: raw[k] for k in raw if k == "kind"}


def departures(config: TrainConfig) -> JsonObject:
    """The kinds, and the keys that differ from their defaults. A new key changes neither."""
    raw = config.to_dict()
    kinds = _kinds(raw)
    usual = flatten(from_dict(TrainConfig, kinds).to_dict())
    raw["remat"] = config.remat or None  # false was once its default
    return flatten(kinds) | {k: v for k, v in flatten(raw).items() if usual.get(k) != v}


def _full_key(key: str, raw: JsonObject) -> str:
    """An override may give just the end of a key, such as `lr`, if only one key ends so."""
    known = flatten(from_dict(TrainConfig, _kinds(raw)).to_dict())
    matches = [name for name in known if name.endswith(f".{key}")]
    if key in known or key in ("model", "data", "optimizer", "teacher"):
        return key
    if not matches and "." in key:  # of a section that is empty, or that a later override fills
        if key.startswith(("rope_scaling.", "yarn.")):
            return f"model.backbone.{key}"
        return f"model.{key}" if key.startswith(("head.", "backbone.")) else key
    if not matches:
        raise unknown_key(key, known)
    if len(matches) > 1:
        raise InputError(f"The override {key!r} could mean {' or '.join(matches)}. Write it whole.")
    return matches[0]
