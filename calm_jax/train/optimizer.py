"""AdamW with clipping, and its learning-rate schedule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from calm_jax.config import Config, Count, Fraction, Natural, NonNegative, Positive


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The defaults are the paper's.

    The schedule names its own steps, so a run that is stopped and then extended is the same run.
    """

    lr: Positive = 3e-4
    warmup: Natural = 2000
    decay_until: Count | None = None  # a linear decay that ends at this step
    decay_share: Fraction = 0.5  # of the steps up to `decay_until`
    final_lr_share: Fraction = 0.05
    b1: Fraction = 0.9
    b2: Fraction = 0.95
    weight_decay: NonNegative = 0.1
    clip_norm: Positive = 1.0

    def learning_rate(self, updates_done: Any) -> jax.Array:
        step = updates_done + 1
        rate = self.lr * jnp.minimum(step / max(self.warmup, 1), 1)
        if self.decay_until is None:
            return rate
        left = (self.decay_until - step) / max(self.decay_share * self.decay_until, 1)
        return rate * (self.final_lr_share + (1 - self.final_lr_share) * jnp.clip(left, 0, 1))

    def build(self) -> optax.GradientTransformation:
        """Gives the direction of an update. The step scales it by `learning_rate`."""
        # These names are part of the checkpoint format.
        return optax.named_chain(
            ("clip", optax.stateless(self._clip)),
            ("adam", optax.scale_by_adam(self.b1, self.b2)),
            ("decay", optax.add_decayed_weights(self.weight_decay, _is_matrix)),
        )

    def _clip(self, grads: Any, _: Any) -> Any:
        """One factor, which fuses into Adam. Optax's division would be a pass of its own."""
        return optax.tree.scale(jnp.minimum(self.clip_norm / optax.tree.norm(grads), 1), grads)


def _is_matrix(params: Any) -> Any:
    """Biases and the norms' scales do not decay."""
    return jax.tree.map_with_path(lambda path, _: "weight" in jax.tree_util.keystr(path), params)
