"""The flow-matching head: a learnt velocity carries noise to a latent vector."""

import dataclasses
from typing import ClassVar, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from calm_jax.core.sharding import varying_as
from calm_jax.heads.denoiser import TIMES, DenoiserConfig, DenoisingHead, Steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlowHeadConfig(DenoiserConfig):
    """The defaults are the original's."""

    kind: ClassVar[str] = "flow"

    sampling_steps: Steps = 10
    solver: Literal["midpoint", "euler"] = "midpoint"

    def build(self, width: int, latent_size: int, *, rngs: nnx.Rngs) -> "FlowHead":
        return FlowHead(self, width, latent_size, rngs=rngs)

    @property
    def times(self) -> np.ndarray:
        count = self.sampling_steps
        within = [0, 0.5 / count] if self.solver == "midpoint" else [0]
        starts = (np.arange(count) / count).astype(np.float32)
        return _whole_time(starts[:, None] + np.array(within, np.float32))


_Times = TypeVar("_Times", np.ndarray, Array)


def _whole_time(tau: _Times) -> _Times:
    return (tau * np.float32(TIMES)).astype(np.int32)


class FlowHead(DenoisingHead):
    """A `Head` trained to predict z − x₀ at (1 − τ)x₀ + τz.

    >>> head = FlowHead(FlowHeadConfig(blocks=1), width=16, latent_size=4, rngs=nnx.Rngs(0))
    >>> head.sample(jnp.ones((5, 16)), jax.random.key(0), n=3).shape
    (3, 5, 4)
    """

    config: FlowHeadConfig

    def __call__(
        self, hidden: Float[Array, "*positions width"], noise: Float[Array, "*n_positions l"]
    ) -> Float[Array, "*n_positions l"]:
        """The latents that standard normal `noise` flows to."""
        state, count = self.net.state_in(hidden), self.config.sampling_steps

        def step(x: Array, times: Array) -> tuple[Array, None]:
            velocity = self.net.given(x, times[0] + state)
            if self.config.solver == "midpoint":
                velocity = self.net.given(x + velocity / (2 * count), times[1] + state)
            return x + velocity / count, None

        times = self.net.schedule(self.config.times, state.dtype)
        return lax.scan(step, varying_as(noise, state), times)[0]

    def sample(
        self, hidden: Float[Array, "*positions width"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        return self(hidden, jax.random.normal(key, (n, *hidden.shape[:-1], self.latent_size)))

    def loss_at(
        self, hidden: Array, latents: Array, tau: Array, noise: Array, *, remat: bool = False
    ) -> Array:
        between = (1 - tau[..., None]) * noise + tau[..., None] * latents
        velocity = self.net(between, _whole_time(tau), self.net.state_in(hidden), remat=remat)
        return jnp.mean((velocity - (latents - noise)) ** 2, -1)
