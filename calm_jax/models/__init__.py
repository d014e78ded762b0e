"""The autoencoder and the language models."""

from calm_jax.models.autoencoder import Autoencoder, AutoencoderConfig
from calm_jax.models.base import LanguageModel
from calm_jax.models.calm import Calm, CalmConfig
from calm_jax.models.transformer import Transformer, TransformerConfig

MODELS = {config.kind: config for config in (AutoencoderConfig, CalmConfig, TransformerConfig)}

__all__ = [
    "MODELS",
    "Autoencoder",
    "AutoencoderConfig",
    "Calm",
    "CalmConfig",
    "LanguageModel",
    "Transformer",
    "TransformerConfig",
]
