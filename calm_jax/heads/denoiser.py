"""What the flow and diffusion heads share: their network, and their training."""

import abc
import copy
import dataclasses
from typing import Annotated, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax._util.config import Bound, Count
from calm_jax.core.random import by_row
from calm_jax.core.types import Posterior
from calm_jax.heads.base import HeadConfig
from calm_jax.layers.linear import FAN_IN, FAN_OUT, Linear
from calm_jax.layers.norms import LayerNorm, standardize

TIMES = 1000
Steps = Annotated[int, Bound(lambda n: 1 <= n <= TIMES, f"between 1 and {TIMES}")]

_FREQUENCIES = (10_000.0 ** -(np.arange(128) / 128)).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenoiserConfig(HeadConfig):
    outputs: ClassVar[int] = 1  # for each of the latent's dimensions

    blocks: Count = 4
    samples: Count = 8  # replicas of each state in training

    @property
    @abc.abstractmethod
    def times(self) -> np.ndarray:
        """Those at which a draw runs the network, with a row for each step."""

    @property
    def evaluations(self) -> int:
        """How often one draw runs the network."""
        return self.times.size

    def _pass_flops(self, width: int, latent_size: int) -> int:
        return 2 * ((5 * self.blocks + 2) * width**2 + (1 + self.outputs) * latent_size * width)

    def sampling_flops(self, width: int, latent_size: int) -> int:
        """Without the embeddings of `times`, which a model loaded for decoding has stored."""
        return 2 * width**2 + self.evaluations * self._pass_flops(width, latent_size)

    def training_flops(self, width: int, latent_size: int) -> int:
        time = 2 * width * (width + 2 * len(_FREQUENCIES))
        return 2 * width**2 + self.samples * (time + self._pass_flops(width, latent_size))

    def training_activations(self, width: int, latent_size: int, remat: bool) -> int:
        return self.samples * width * (self.blocks + 12 if remat else 7 * self.blocks + 6)


class ModulatedBlock(nnx.Module):
    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.modulation = Linear(width, 3 * width, std=0.0, rngs=rngs)
        self.norm = LayerNorm(width)
        self.up = Linear(width, width, FAN_OUT, std=None, rngs=rngs)
        self.down = Linear(width, width, FAN_IN, std=None, rngs=rngs)

    def __call__(self, x: Array, y: Array) -> Array:
        shift, scale, gate = jnp.split(self.modulation(y), 3, axis=-1)
        return x + gate * self.down(jax.nn.silu(self.up(self.norm(x) * (1 + scale) + shift)))


class Schedule(nnx.Variable[Array]):
    """A sampler's embedded times. Loading computes them, so their last bits vary by machine."""


class Denoiser(nnx.Module):
    """An MLP on a noisy latent, whose norms are modulated by the time and the backbone's state."""

    _schedule: Schedule | None = None

    def __init__(
        self, blocks: int, width: int, latent_size: int, outputs: int, *, rngs: nnx.Rngs
    ) -> None:
        self.time_in = Linear(2 * len(_FREQUENCIES), width, FAN_OUT, rngs=rngs)
        self.time_out = Linear(width, width, FAN_IN, rngs=rngs)
        self.state_in = Linear(width, width, std=None, rngs=rngs)
        self.latent_in = Linear(latent_size, width, std=None, rngs=rngs)
        self.blocks = nnx.List([ModulatedBlock(width, rngs=rngs) for _ in range(blocks)])
        self.out_modulation = Linear(width, 2 * width, std=0.0, rngs=rngs)
        self.out = Linear(width, outputs, std=0.0, rngs=rngs)

    def embed(self, time: ArrayLike, dtype: DTypeLike) -> Float[Array, "... width"]:
        angles = jnp.asarray(time, jnp.float32)[..., None] * _FREQUENCIES
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1).astype(dtype)
        return self.time_out(jax.nn.silu(self.time_in(waves)))

    def schedule(self, times: np.ndarray, dtype: DTypeLike) -> Float[Array, "... width"]:
        """The embeddings of the sampler's `times`."""
        if self._schedule is None:
            return self.embed(times, dtype)
        return self._schedule[...].astype(dtype)

    def with_schedule(self, times: np.ndarray, dtype: DTypeLike) -> Self:
        net = copy.copy(self)
        net._schedule = Schedule(jax.jit(lambda net: net.embed(times, dtype))(self))
        return net

    def __call__(
        self,
        latents: Float[Array, "*#positions l"],
        time: Int[Array, "*#positions"],
        state: Float[Array, "*#positions width"],
        *,
        remat: bool = False,
    ) -> Float[Array, "*positions outputs"]:
        """`state` is `state_in` of the backbone's, which every step and replica shares."""
        return self.given(latents, self.embed(time, state.dtype) + state, remat=remat)

    def given(
        self,
        latents: Float[Array, "*#positions l"],
        condition: Float[Array, "*#positions width"],
        *,
        remat: bool = False,
    ) -> Float[Array, "*positions outputs"]:
        """The same, where `condition` is the sum of the embedded time and the state."""
        y = jax.nn.silu(condition)
        x = self.latent_in(latents.astype(y.dtype))
        apply = jax.checkpoint(ModulatedBlock.__call__) if remat else ModulatedBlock.__call__
        for block in self.blocks:
            x = apply(block, x, y)
        shift, scale = jnp.split(self.out_modulation(y), 2, axis=-1)
        return self.out(standardize(x).astype(x.dtype) * (1 + scale) + shift).astype(jnp.float32)


class DenoisingHead(nnx.Module):
    """A `Head` that runs a `Denoiser` several times for a draw."""

    def __init__(
        self, config: DenoiserConfig, width: int, latent_size: int, *, rngs: nnx.Rngs
    ) -> None:
        self.config, self.latent_size = config, latent_size
        outputs = config.outputs * latent_size
        self.net = Denoiser(config.blocks, width, latent_size, outputs, rngs=rngs)

    def for_decoding(self, dtype: DTypeLike) -> Self:
        """A copy that has embedded the sampler's times, which are the same for every block."""
        head = copy.copy(self)
        head.net = self.net.with_schedule(self.config.times, dtype)
        return head

    @abc.abstractmethod
    def loss_at(
        self, hidden: Array, latents: Array, tau: Array, noise: Array, *, remat: bool = False
    ) -> Array:
        """The loss with its random draws given. `tau` is the time, in [0, 1)."""

    def loss(
        self,
        hidden: Float[Array, "*positions width"],
        target: Posterior,
        key: PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
        remat: bool = False,
    ) -> Float[Array, "*positions"]:
        latent_key, time_key, noise_key = jax.random.split(key, 3)
        shape = self.config.samples, *target.mean.shape
        deviations = by_row(jax.random.normal, latent_key, shape, rows, 1)
        latents = target.mean + jnp.exp(target.log_std) * deviations
        tau = by_row(jax.random.uniform, time_key, shape[:-1], rows, 1)
        noise = by_row(jax.random.normal, noise_key, shape, rows, 1)
        return self.loss_at(hidden, latents, tau, noise, remat=remat).mean(0)
