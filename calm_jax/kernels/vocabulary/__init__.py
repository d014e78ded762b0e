"""Cross-entropy and argmax over a vocabulary, a chunk of it at a time."""

from calm_jax.kernels.vocabulary.xla import Table, argmax, cross_entropy

__all__ = ["Table", "argmax", "cross_entropy"]
