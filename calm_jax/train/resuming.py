"""The config with which a stored run goes on."""

import dataclasses
from collections.abc import Callable, Sequence

from calm_jax._store.migrations.runs import upgrade_run
from calm_jax._util.config import flatten, from_dict
from calm_jax._util.overrides import Changes, assign
from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.core.hosts import on_leader
from calm_jax.errors import InputError
from calm_jax.io.checkpoints import latest_step
from calm_jax.io.run import CHECKPOINTS, MANIFEST
from calm_jax.train.config import (
    TrainConfig,
    decaying_to_the_end,
    given_keys,
    kind_of,
    laid_over,
    preset_of,
)

DECAY = "optimizer.decay_until"
_RETENTION = "keep_last", "keep_every"

# A run may change these when it resumes.
FREE_KEYS = {
    *("steps", DECAY, "log_every", "checkpoint_every", *_RETENTION),
    *("valid_every", "valid_windows", "valid_samples", "valid_prompt"),
    *("max_skipped_steps", "min_reconstruction", "accumulate", "remat"),
    *(f"model.head.{key}" for key in ("kernel", "sampling_steps", "solver", "clip")),
}


def read_manifest(out: Path) -> JsonObject:
    return upgrade_run(MANIFEST.read(out))


@dataclasses.dataclass(frozen=True)
class Begun:
    """A run that has a checkpoint."""

    out: Path
    config: TrainConfig
    preset: str | None  # if it is known
    possible_presets: Sequence[str]  # if it is not

    @classmethod
    def find(cls, out: Path) -> "Begun | None":
        def read() -> JsonObject | None:
            has_begun = MANIFEST.is_in(out) and latest_step(out / CHECKPOINTS)
            return read_manifest(out) if has_begun else None

        manifest = on_leader(read)
        if manifest is None:
            return None
        config = from_dict(TrainConfig, manifest["config"])
        return cls(out, config, manifest["preset"], manifest.get("possible_presets", ()))

    def resumed_by(
        self, name: str, changes: Changes, as_new: Callable[[], TrainConfig]
    ) -> TrainConfig:
        """A key that the command does not give keeps the run's value.

        Args:
            as_new: Gives the config that the command would begin.
        """
        if self._is_named_by(name):
            config = laid_over(self.config, name, changes)
            given = given_keys(name, changes, config)
        elif self.preset:
            raise InputError(
                f"{self.out} holds another run, of the preset {self.preset}. Name that one to go "
                "on with it, or choose another `out`."
            )
        else:  # only its settings can show that this is the run's preset
            config = as_new()
            given = given_keys(name, changes, config)
            config = self._with_own_values(config, FREE_KEYS - given)
        return self._extended(config, may_move_decay=DECAY not in given)

    def resumed_as(self, config: TrainConfig) -> TrainConfig:
        """A whole config gives every key, but its defaults delete no checkpoint."""
        usual = TrainConfig()
        unset = {key for key in _RETENTION if getattr(config, key) == getattr(usual, key)}
        return self._extended(self._with_own_values(config, unset), may_move_decay=False)

    def _is_named_by(self, name: str) -> bool:
        preset = preset_of(name)
        if preset is None:  # a user's own file
            return kind_of(name) in (None, self.config.model.kind)
        if preset in self.possible_presets:
            return kind_of(preset) == self.config.model.family
        return preset == self.preset

    def _with_own_values(self, config: TrainConfig, keys: set[str]) -> TrainConfig:
        raw = config.to_dict()
        own = flatten(self.config.to_dict())
        for key in keys & own.keys() & flatten(raw).keys():
            assign(raw, key, own[key])
        return from_dict(TrainConfig, raw)

    def _extended(self, config: TrainConfig, may_move_decay: bool) -> TrainConfig:
        if config.steps <= self.config.steps:
            return config
        longer = decaying_to_the_end(config)
        end = config.optimizer.decay_until
        if longer != config and not may_move_decay and end == self.config.optimizer.decay_until:
            raise InputError(
                f"The rate has decayed to {config.optimizer.final_lr_share:.0%} by step {end:,}, "
                f"so steps up to {config.steps:,} would learn little. Give "
                f"decay_until={config.steps} too."
            )
        return longer if may_move_decay else config
