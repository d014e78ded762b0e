"""The config with which a stored run goes on."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from calm_jax._util.config import flatten, from_dict
from calm_jax._util.paths import Path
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


@dataclasses.dataclass(frozen=True)
class Begun:
    """A run that has a checkpoint."""

    out: Path
    config: TrainConfig
    preset: str | None  # unless it began from a whole config, or before runs recorded this
    edition: int

    @classmethod
    def find(cls, out: Path) -> "Begun | None":
        def read() -> dict[str, Any] | None:
            has_begun = MANIFEST.is_in(out) and latest_step(out / CHECKPOINTS)
            return MANIFEST.read(out) if has_begun else None

        manifest = on_leader(read)
        if manifest is None:
            return None
        config = from_dict(TrainConfig, manifest["config"])
        return cls(out, config, manifest.get("preset"), manifest.get("presets", 1))

    def resumed_by(
        self, name: str, overrides: Sequence[str], resolve: Callable[[int], TrainConfig]
    ) -> TrainConfig:
        """A key that the command does not give keeps the run's value.

        Args:
            resolve: Gives the config that the command would begin, in an edition of the presets.
        """
        preset = preset_of(name)
        is_own_file = preset is None and kind_of(name) in (None, self.config.model.kind)
        if is_own_file or (preset and preset == self.preset):
            config = laid_over(self.config, name, overrides)
            given = given_keys(name, overrides, config)
        elif self.preset:
            raise InputError(
                f"{self.out} holds another run, of the preset {self.preset}. Name that one to go "
                "on with it, or choose another `out`."
            )
        else:  # only its settings can show that this is the run's preset
            config = self._as_it_would_begin(resolve)
            given = given_keys(name, overrides, config)
            config = self._with_own_values(config, FREE_KEYS - given)
        return self._extended(config, may_move_decay=DECAY not in given)

    def resumed_as(self, config: TrainConfig) -> TrainConfig:
        """A whole config gives every key, but its defaults delete no checkpoint."""
        usual = TrainConfig()
        unset = {key for key in _RETENTION if getattr(config, key) == getattr(usual, key)}
        return self._extended(self._with_own_values(config, unset), may_move_decay=False)

    def _as_it_would_begin(self, resolve: Callable[[int], TrainConfig]) -> TrainConfig:
        try:
            return resolve(self.edition)
        except InputError:
            if self.edition != 2:  # which gave way to the first where a command did not fit it
                raise
            return resolve(1)

    def _with_own_values(self, config: TrainConfig, keys: set[str]) -> TrainConfig:
        raw, own = config.to_dict(), flatten(self.config.to_dict())
        for key in keys & own.keys() & flatten(raw).keys():
            *sections, last = key.split(".")
            section = raw
            for name in sections:
                section = section[name]
            section[last] = own[key]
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
