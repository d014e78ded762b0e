"""Generative heads: from a backbone state to the next block's latent vector."""

from calm_jax.heads.base import Head, HeadConfig
from calm_jax.heads.energy import EnergyHead, EnergyHeadConfig

HEADS: dict[str, type[HeadConfig]] = {config.kind: config for config in [EnergyHeadConfig]}

__all__ = ["HEADS", "EnergyHead", "EnergyHeadConfig", "Head", "HeadConfig"]
