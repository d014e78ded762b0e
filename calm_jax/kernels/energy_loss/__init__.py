"""The energy score of samples against a Gaussian posterior."""

from calm_jax.kernels.energy_loss.api import ENERGY_LOSS, Implementation, energy_loss

__all__ = ["ENERGY_LOSS", "Implementation", "energy_loss"]
