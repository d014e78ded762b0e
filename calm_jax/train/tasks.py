"""What the trainer optimises: one task for each kind of model."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax.eval.flops import autoencoder_training_flops, calm_training_flops
from calm_jax.models import Autoencoder, AutoencoderConfig, Calm, CalmConfig
from calm_jax.models.base import require_whole_blocks, require_window
from calm_jax.text.packing import Packing


class Loss(NamedTuple):
    """Sums and not means, so that parts of a batch add up exactly. Divide each by `weight`."""

    total: Float[Array, ""]
    weight: Float[Array, ""]
    metrics: dict[str, Float[Array, ""]]


class Task(Protocol):
    """Hashable settings. Making one checks them, so that nothing fails after compiling."""

    needs_autoencoder: ClassVar[bool]

    @property
    def packing(self) -> Packing: ...

    @property
    def flops_per_token(self) -> float: ...

    def init(self, key: PRNGKeyArray, autoencoder: Any) -> Any:
        """A fresh model. The trainer updates its `nnx.Param`s."""

    def loss(self, model: Any, tokens: Int[Array, "batch window"], key: PRNGKeyArray) -> Loss: ...


@dataclasses.dataclass(frozen=True)
class AutoencoderTask:
    config: AutoencoderConfig
    autoencoder: None
    window: int
    pad: int
    dtype: jnp.dtype

    needs_autoencoder: ClassVar[bool] = False
    packing: Packing = "documents"

    def __post_init__(self) -> None:
        require_whole_blocks(self.window, self.config.block_size, "The window")

    @property
    def flops_per_token(self) -> float:
        return autoencoder_training_flops(self.config)

    def init(self, key: PRNGKeyArray, autoencoder: None) -> Autoencoder:
        return Autoencoder(self.config, dtype=self.dtype, rngs=nnx.Rngs(key))

    def loss(self, model: Autoencoder, tokens: Array, key: PRNGKeyArray) -> Loss:
        # Padding counts here: CALM's last block of a document has to decode with it.
        losses, parts = model.loss(tokens, model.corruption(key, tokens))
        metrics = {name: part.sum() for name, part in parts.items()}
        return Loss(losses.sum(), jnp.float32(losses.size), metrics)


@dataclasses.dataclass(frozen=True)
class CalmTask:
    config: CalmConfig
    autoencoder: AutoencoderConfig
    window: int
    pad: int
    dtype: jnp.dtype

    needs_autoencoder: ClassVar[bool] = True

    def __post_init__(self) -> None:
        size = self.config.block_size
        self.config.check_autoencoder(self.autoencoder)
        require_window(self.window, size, self.config.backbone.max_positions * size)

    @property
    def packing(self) -> Packing:
        return self.config.packing

    @property
    def flops_per_token(self) -> float:
        return calm_training_flops(self.config, self.autoencoder, self.window)

    def init(self, key: PRNGKeyArray, autoencoder: Autoencoder) -> Calm:
        return Calm(self.config, autoencoder, dtype=self.dtype, rngs=nnx.Rngs(key))

    def loss(self, model: Calm, tokens: Array, key: PRNGKeyArray) -> Loss:
        # A block that starts with padding opens a document, and is there only as context.
        counted = tokens[:, model.block_size :: model.block_size] != self.pad
        losses = jnp.where(counted, model.loss(tokens, key), 0)
        return Loss(losses.sum(), counted.sum(dtype=jnp.float32), {})


TASKS: dict[str, Any] = {AutoencoderConfig.kind: AutoencoderTask, CalmConfig.kind: CalmTask}
