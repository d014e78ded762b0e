"""The diffusion head, with the cosine schedule and learnt variance of Nichol and Dhariwal, 2021."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from calm_jax._util.config import Bound, Positive
from calm_jax.core.sharding import varying_as
from calm_jax.heads.denoiser import TIMES, DenoiserConfig, DenoisingHead

_HALF_BIN = 1 / 255  # of the likelihood at time 0, which was made for pixels in [−1, 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DiffusionHeadConfig(DenoiserConfig):
    """The defaults are the original's, but for `clip`.

    The first step back multiplies the network's error by about 300, from which a small model never
    recovers. Bounding the latent that each step implies stops that. The original has no bound.
    """

    kind: ClassVar[str] = "diffusion"
    outputs: ClassVar[int] = 2  # the noise and the variance

    sampling_steps: Annotated[int, Bound(lambda n: 2 <= n <= TIMES, f"between 2 and {TIMES}")] = 100
    clip: Positive | None = 10.0

    def build(self, width: int, latent_size: int, *, rngs: nnx.Rngs) -> "DiffusionHead":
        return DiffusionHead(self, width, latent_size, rngs=rngs)

    @property
    def times(self) -> np.ndarray:
        return np.asarray(_schedule(self.sampling_steps).time)


_Column = Array | np.ndarray


class _Step(NamedTuple):
    """The noising process at a time: x = signal·z + spread·ε."""

    time: _Column
    signal: _Column
    spread: _Column
    keep: _Column  # the step before has the mean keep·x − remove·ε
    remove: _Column
    least_log_variance: _Column  # the true posterior's
    most_log_variance: _Column  # log β


@functools.cache
def _schedule(count: int) -> _Step:
    """The process that visits `count` evenly spread times, worked out in float64."""
    curve = np.cos((np.arange(TIMES + 1) / TIMES + 0.008) / 1.008 * np.pi / 2) ** 2
    times = np.round(np.linspace(0, TIMES - 1, count)).astype(int)
    left = np.cumprod(np.maximum(curve[1:] / curve[:-1], 0.001))[times]
    before = np.r_[1, left[:-1]]
    beta = 1 - left / before
    variance = beta * (1 - before) / (1 - left)
    variance[0] = variance[1]
    keep, spread = (1 - beta) ** -0.5, np.sqrt(1 - left)
    columns = times, left**0.5, spread, keep, keep * beta / spread, np.log(variance), np.log(beta)
    return _Step(*(column.astype(np.float32)[:, None] for column in columns))


def _log_bin(x: Array, mean: Array, log_variance: Array) -> Array:
    """The log-probability of the bin around `x`. The outermost bins are open."""

    def below(edge: Array) -> Array:
        u = (edge - mean) * jnp.exp(-log_variance / 2)
        return (1 + jnp.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3))) / 2

    upper = jnp.where(x > 0.999, 1, below(x + _HALF_BIN))
    lower = jnp.where(x < -0.999, 0, below(x - _HALF_BIN))
    return jnp.log(jnp.maximum(upper - lower, 1e-12))


class DiffusionHead(DenoisingHead):
    """A `Head` trained to predict the noise in a noised latent, and the variance of a step back.

    >>> config = DiffusionHeadConfig(blocks=1, sampling_steps=5)
    >>> head = DiffusionHead(config, width=16, latent_size=4, rngs=nnx.Rngs(0))
    >>> head.sample(jnp.ones((5, 16)), jax.random.key(0), n=3).shape
    (3, 5, 4)
    """

    config: DiffusionHeadConfig

    def _predict(
        self, x: Array, at: _Step, condition: Array, remat: bool = False
    ) -> tuple[Array, Array]:
        noise, v = jnp.split(self.net.given(x, condition, remat=remat), 2, axis=-1)
        return noise, (v + 1) / 2 * at.most_log_variance + (1 - v) / 2 * at.least_log_variance

    def __call__(
        self, hidden: Float[Array, "*positions width"], noise: Callable[[ArrayLike], Array]
    ) -> Float[Array, "*n_positions l"]:
        """Ancestral sampling from `noise(0)`, where step i = 1, 2, … adds `noise(i)`."""
        state, count = self.net.state_in(hidden), self.config.sampling_steps

        def step(x: Array, inputs: tuple[_Column, _Step, Array]) -> tuple[Array, None]:
            number, at, times = inputs
            predicted, log_variance = self._predict(x, at, times[0] + state)
            if self.config.clip:
                slack = self.config.clip * at.signal
                predicted = jnp.clip(predicted, (x - slack) / at.spread, (x + slack) / at.spread)
            added = jnp.where(at.time > 0, jnp.exp(log_variance / 2) * noise(number), 0)
            return at.keep * x - at.remove * predicted + added, None

        embedded = self.net.schedule(self.config.times, state.dtype)
        steps = count - np.arange(count), _schedule(count), embedded
        return lax.scan(step, varying_as(noise(0), state), steps, reverse=True)[0]

    def sample(
        self, hidden: Float[Array, "*positions width"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        shape = n, *hidden.shape[:-1], self.latent_size
        return self(hidden, lambda i: jax.random.normal(jax.random.fold_in(key, i), shape))

    def loss_at(
        self, hidden: Array, latents: Array, tau: Array, noise: Array, *, remat: bool = False
    ) -> Array:
        """The variational term trains the variance alone."""
        time = jnp.minimum(tau * TIMES, TIMES - 1).astype(jnp.int32)
        at = _Step(*(jnp.asarray(column)[time] for column in _schedule(TIMES)))
        x = at.signal * latents + at.spread * noise
        condition = self.net.embed(at.time[..., 0], hidden.dtype) + self.net.state_in(hidden)
        predicted, log_variance = self._predict(x, at, condition, remat)
        gap = at.remove * (noise - lax.stop_gradient(predicted))  # our mean, less the true one
        excess = log_variance - at.least_log_variance
        kl = (excess - 1 + jnp.exp(-excess) + gap**2 * jnp.exp(-log_variance)) / 2
        nats = jnp.where(at.time > 0, kl, -_log_bin(latents, latents + gap, log_variance))
        return jnp.mean((predicted - noise) ** 2 + nats / math.log(2), -1)
