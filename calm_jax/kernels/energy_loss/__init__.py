"""The energy score of samples against a Gaussian posterior."""

from calm_jax.kernels.energy_loss.api import (
    Implementation,
    available_implementations,
    best_implementation,
    energy_loss,
)

__all__ = ["Implementation", "available_implementations", "best_implementation", "energy_loss"]
