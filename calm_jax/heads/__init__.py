"""Generative heads: from a backbone state to the next block's latent vector."""

from calm_jax.heads.base import HEADS, Head, HeadConfig, TokenHeadConfig
from calm_jax.heads.diffusion import DiffusionHead, DiffusionHeadConfig
from calm_jax.heads.energy import EnergyHead, EnergyHeadConfig
from calm_jax.heads.flow import FlowHead, FlowHeadConfig
from calm_jax.heads.logit import LogitHead, LogitHeadConfig

__all__ = [
    "HEADS",
    "DiffusionHead",
    "DiffusionHeadConfig",
    "EnergyHead",
    "EnergyHeadConfig",
    "FlowHead",
    "FlowHeadConfig",
    "Head",
    "HeadConfig",
    "LogitHead",
    "LogitHeadConfig",
    "TokenHeadConfig",
]
