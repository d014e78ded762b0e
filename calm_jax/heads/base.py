"""The interface of a head."""

import abc
from typing import Protocol

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax.config import Config
from calm_jax.core.types import Posterior


class Head(Protocol):
    """A distribution over latent vectors, given a state."""

    def loss(
        self,
        hidden: Float[Array, "*positions width"],
        target: Posterior,
        key: PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
        remat: bool = False,
    ) -> Float[Array, "*positions"]:
        """How far the distribution is from `target` at each position.

        Args:
            rows: The numbers of the first axis's entries in a larger batch, which fix their draws.
            remat: Whether to compute activations again in the backward pass.
        """

    def sample(
        self, hidden: Float[Array, "*positions width"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        """`n` independent draws for each position."""


class HeadConfig(Config, abc.ABC):
    @abc.abstractmethod
    def build(self, width: int, latent_size: int, *, rngs: nnx.Rngs) -> Head:
        """A fresh head for states of this `width`."""

    @abc.abstractmethod
    def sampling_flops(self, width: int, latent_size: int) -> int:
        """The FLOPs of the matrix products in one draw."""

    @abc.abstractmethod
    def training_activations(self, width: int, latent_size: int, remat: bool) -> int:
        """About how many numbers one position's `loss` keeps for its backward pass."""

    @abc.abstractmethod
    def training_flops(self, width: int, latent_size: int) -> int:
        """The FLOPs of the matrix products in one position's `loss`, forward only."""
