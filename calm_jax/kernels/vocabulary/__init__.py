"""Cross-entropy and argmax over a vocabulary, a chunk of it at a time."""

from calm_jax.kernels.vocabulary.xla import argmax, cross_entropy

__all__ = ["argmax", "cross_entropy"]
