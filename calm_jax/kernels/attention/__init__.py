"""Causal attention over a whole sequence, by JAX's own kernels."""

from calm_jax.kernels.attention.api import best_implementation, causal_attention

__all__ = ["best_implementation", "causal_attention"]
