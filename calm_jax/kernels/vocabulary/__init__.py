"""Cross-entropy and argmax over a vocabulary, without the full logits."""

from calm_jax.kernels.vocabulary.one_pass import Prediction, summed_cross_entropy
from calm_jax.kernels.vocabulary.xla import CHUNK, Table, argmax, cross_entropy

__all__ = ["CHUNK", "Prediction", "Table", "argmax", "cross_entropy", "summed_cross_entropy"]
