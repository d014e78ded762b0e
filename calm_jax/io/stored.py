"""A model as every stored format yields it: configs, and arrays by name."""

from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.typing import DTypeLike

from calm_jax.core.trees import named_arrays
from calm_jax.models import AutoencoderConfig


class Stored(NamedTuple):
    config: Any
    autoencoder: AutoencoderConfig | None  # the config of the frozen one inside, if any
    arrays: dict[str, Any]
    window: int | None = None  # in training, if the format records it


class Checkpoint(NamedTuple):
    """What a folder in PyTorch's manner holds."""

    settings: dict[str, Any]
    tensors: dict[str, Any]


def array_shapes(config: Any, autoencoder: AutoencoderConfig | None) -> dict[str, Any]:
    return named_arrays(abstract_model(config, autoencoder, "float32"))


def abstract_model(config: Any, autoencoder: AutoencoderConfig | None, dtype: DTypeLike) -> Any:
    """The model with shapes in place of arrays."""

    def build() -> Any:
        options: dict[str, Any] = {"dtype": dtype, "rngs": nnx.Rngs(0)}
        frozen = [autoencoder.build(**options)] if autoencoder else []
        return config.build(*frozen, **options)

    return jax.eval_shape(build)
