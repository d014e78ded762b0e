"""AdamW or Muon with clipping, and the learning rate's schedule."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from calm_jax._util.config import Config, Count, Fraction, Natural, NonNegative, Positive
from calm_jax.core.trees import name_of

_NEWTON_SCHULZ_STEPS = 3  # each costs a tiny model a tenth of its gradient
_TABLES = "embedding", "output", "head.token_embedding"
_SIDES = optax.contrib.MuonDimensionNumbers(-2, -1)  # of a matrix, or of each in a stack
_ADAM_RMS = 0.2  # of a usual update, so that Muon can share Adam's rate


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The defaults are the paper's.

    The schedule names its own steps, so a run that stops early has the rates of a longer one.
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
    muon: bool = False  # for the linear maps

    def learning_rate(self, updates_done: jax.typing.ArrayLike) -> jax.Array:
        step = updates_done + 1
        rate = self.lr * jnp.minimum(step / max(self.warmup, 1), 1)
        if self.decay_until is None:
            return rate
        left = (self.decay_until - step) / max(self.decay_share * self.decay_until, 1)
        return rate * (self.final_lr_share + (1 - self.final_lr_share) * jnp.clip(left, 0, 1))

    def build(self) -> optax.GradientTransformation:
        """Gives the direction of an update. The step scales it by `learning_rate`."""
        adam = optax.scale_by_adam(self.b1, self.b2)
        if self.muon:
            adam = optax.partition({"adam": adam, "muon": _muon()}, _rules)
        # These names are part of the checkpoint format.
        return optax.named_chain(
            ("clip", optax.stateless(self._clip)),
            ("adam", adam),
            ("decay", optax.add_decayed_weights(self.weight_decay, _is_matrix)),
        )

    def to_optax(self) -> optax.GradientTransformation:
        """The trainer's whole update, with its schedule, for a loop of your own."""
        return optax.chain(self.build(), optax.scale_by_learning_rate(self.learning_rate))

    @staticmethod
    def muon_dimensions(params: PyTree) -> PyTree:
        """For `optax.contrib.muon`: each layer's linear maps get Muon, and all else gets Adam."""
        return jax.tree.map(lambda rule: _SIDES if rule == "muon" else None, _rules(params))

    def flops(self, params: PyTree) -> int:
        """Of the matrix products in one update. Adam has none."""
        total = 0
        for leaf, rule in zip(*map(jax.tree.leaves, (params, _rules(params))), strict=True):
            if self.muon and rule == "muon":
                short, long = sorted(leaf.shape[-2:])
                total += math.prod(leaf.shape[:-2]) * 2 * short**2 * (2 * long + short)
        return _NEWTON_SCHULZ_STEPS * total

    def _clip(self, grads: PyTree, _: PyTree) -> PyTree:
        """One factor, which fuses into Adam. Optax's division would be a pass of its own."""
        return optax.tree.scale(jnp.minimum(self.clip_norm / optax.tree.norm(grads), 1), grads)


def _is_matrix(params: PyTree) -> PyTree:
    """Biases and the norms' scales do not decay."""
    return jax.tree.map_with_path(lambda path, _: "weight" in jax.tree_util.keystr(path), params)


def _rules(params: PyTree) -> PyTree:
    """A table of tokens is no linear map: most of its rows have no part in a step."""

    def rule(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
        *owners, last = name_of(path).split(".")
        return "muon" if last == "weight" and ".".join(owners) not in _TABLES else "adam"

    return jax.tree.map_with_path(rule, params)


def _muon() -> optax.GradientTransformation:
    """Orthogonalises the momentum of each matrix, and of each layer in a stack of them."""
    return optax.chain(
        optax.contrib.scale_by_muon(
            ns_steps=_NEWTON_SCHULZ_STEPS,
            weight_dimension_numbers=lambda updates: jax.tree.map(lambda _: _SIDES, updates),
        ),
        optax.stateless_with_tree_map(lambda x, _: _ADAM_RMS * max(x.shape[-2:]) ** 0.5 * x),
    )
