"""CALM: a backbone step and one pass of a head give the next K tokens."""

import copy
import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax.cache import AnyCache, ExactCache
from calm_jax.config import Config, Count
from calm_jax.errors import InputError
from calm_jax.heads import HEADS, EnergyHeadConfig, HeadConfig
from calm_jax.layers.backbone import Backbone, BackboneConfig
from calm_jax.layers.linear import FAN_IN, FAN_OUT, Embedding, Linear
from calm_jax.layers.norms import LayerNorm
from calm_jax.models.autoencoder import Autoencoder, AutoencoderConfig
from calm_jax.models.base import into_blocks
from calm_jax.text.packing import Packing


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalmConfig(Config):
    """The defaults are CALM-M's."""

    kind: ClassVar[str] = "calm"

    vocab_size: Count = 128_257
    block_size: Count = 4  # K
    latent_size: Count = 128  # l
    packing: Packing = "documents"
    backbone: BackboneConfig = dataclasses.field(default=BackboneConfig())
    head: HeadConfig = dataclasses.field(default=EnergyHeadConfig(), metadata={"kinds": HEADS})

    def build(self, autoencoder: Autoencoder, *, dtype: DTypeLike, rngs: nnx.Rngs) -> "Calm":
        return Calm(self, autoencoder, dtype=dtype, rngs=rngs)

    def check_autoencoder(self, autoencoder: AutoencoderConfig) -> None:
        for name in "block_size", "latent_size", "vocab_size":
            ours, theirs = getattr(self, name), getattr(autoencoder, name)
            if ours != theirs:
                raise InputError(
                    f"The model's {name} is {ours} and the autoencoder's is {theirs}. "
                    f"Set model.{name}={theirs}, or use an autoencoder with {ours}."
                )


class Frozen(nnx.Variable[Any]):
    """Not an `nnx.Param`, so an optimiser over the parameters neither moves nor decays it."""


class Compressor(nnx.Module):
    """A block's K embeddings to one input vector."""

    def __init__(self, block_size: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.up = Linear(block_size * width, 2 * width, FAN_OUT, rngs=rngs)
        self.down = Linear(2 * width, width, FAN_IN, rngs=rngs)
        self.norm = LayerNorm(width)

    def __call__(self, x: Float[Array, "*blocks k width"]) -> Float[Array, "*blocks width"]:
        return self.norm(self.down(jax.nn.silu(self.up(x.reshape(*x.shape[:-2], -1)))))


class Calm(nnx.Module):
    """A `LanguageModel` that predicts the latent vector of the next block.

    It holds a frozen copy of `autoencoder`, which `nnx.state(model, nnx.Param)` leaves out.
    Parameters are float32, and `dtype` is what the layers compute in.
    """

    def __init__(
        self,
        config: CalmConfig,
        autoencoder: Autoencoder,
        *,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        config.check_autoencoder(autoencoder.config)
        width = config.backbone.width
        self.config = config
        self.embedding = Embedding(config.vocab_size, width, dtype=dtype, rngs=rngs)
        self.compressor = Compressor(config.block_size, width, rngs=rngs)
        self.backbone = Backbone(config.backbone, rngs=rngs)
        self.head = config.head.build(width, config.latent_size, rngs=rngs)
        self.autoencoder: Autoencoder = jax.tree.map(
            lambda variable: Frozen(
                variable.get_value(), logical_axes=getattr(variable, "logical_axes", ())
            ),
            autoencoder,
            is_leaf=lambda node: isinstance(node, nnx.Variable),
        )

    @property
    def block_size(self) -> int:
        return self.config.block_size

    @property
    def context(self) -> int:
        return self.config.backbone.max_positions * self.block_size

    @property
    def packing(self) -> Packing:
        return self.config.packing

    def embed(self, tokens: Int[Array, "*batch n*k"]) -> Float[Array, "*batch n width"]:
        """The backbone's input for each block."""
        return self.compressor(self.embedding(into_blocks(tokens, self.block_size)))

    def __call__(self, tokens: Int[Array, "batch n*k"]) -> Float[Array, "batch n width"]:
        """The state after each block, which predicts the next one."""
        return self.backbone(self.embed(tokens))

    def loss(
        self,
        tokens: Int[Array, "batch n*k"],
        key: PRNGKeyArray,
        *,
        rows: Int[Array, "batch"] | None = None,
        remat: bool = False,
    ) -> Float[Array, "batch n-1"]:
        """The head's loss on every block but the first.

        Args:
            rows: These rows' numbers in a larger batch, so that cutting it up changes no draw.
            remat: Whether to compute activations again in the backward pass, to save memory.
        """
        # The last block rides along unscored, so that a power-of-two length stays one.
        upcoming = jnp.roll(tokens, -self.block_size, axis=-1)
        target = jax.lax.stop_gradient(self.autoencoder.encode(upcoming))
        hidden = self.backbone(self.embed(tokens), remat=remat)
        return self.head.loss(hidden, target, key, rows=rows, remat=remat)[:, :-1]

    def empty_caches(self, batch: int, blocks: int) -> tuple[ExactCache, ...]:
        return self.backbone.empty_caches(batch, blocks, self.embedding.dtype)

    def extend(
        self, caches: tuple[AnyCache, ...], tokens: Int[Array, "batch n*k"]
    ) -> tuple[Float[Array, "batch n width"], tuple[AnyCache, ...]]:
        return self.backbone.extend(caches, self.embed(tokens))

    def draw(
        self, hidden: Float[Array, "*positions width"], key: PRNGKeyArray, n: int
    ) -> Int[Array, "n *positions k"]:
        return self.autoencoder.decode(self.head.sample(hidden, key, n))

    def unstacked(self) -> Self:
        """The same model with separate arrays for each layer, which decodes faster."""
        model = copy.copy(self)
        model.backbone = self.backbone.unstacked()
        return model
