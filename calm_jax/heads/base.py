"""The interface of a head."""

import abc
from typing import Protocol

from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from calm_jax.config import Config
from calm_jax.core.types import Posterior


class Head(Protocol):
    """A distribution over latent vectors, given a state."""

    def loss(
        self, hidden: Float[Array, "*positions width"], target: Posterior, key: PRNGKeyArray
    ) -> Float[Array, "*positions"]:
        """How far the distribution is from `target` at each position."""

    def sample(
        self, hidden: Float[Array, "*positions width"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        """`n` independent draws for each position."""


class HeadConfig(Config, abc.ABC):
    @abc.abstractmethod
    def build(self, width: int, latent_size: int, *, rngs: nnx.Rngs) -> Head:
        """A fresh head for states of this `width`."""

    @abc.abstractmethod
    def training_flops(self, width: int, latent_size: int) -> int:
        """The FLOPs of the matrix products in one position's `loss`, forward only."""
