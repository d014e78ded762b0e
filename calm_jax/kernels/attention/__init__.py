"""Causal attention over a whole sequence, by JAX's own kernels."""

from calm_jax.kernels.attention.api import ATTENTION, causal_attention

__all__ = ["ATTENTION", "causal_attention"]
