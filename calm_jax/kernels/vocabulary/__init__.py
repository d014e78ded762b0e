"""Cross-entropy and argmax over a vocabulary, a chunk of it at a time."""

from calm_jax.kernels.vocabulary.xla import CHUNK, Table, argmax, cross_entropy

__all__ = ["CHUNK", "Table", "argmax", "cross_entropy"]
