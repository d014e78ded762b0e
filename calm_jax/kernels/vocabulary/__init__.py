"""Cross-entropy and argmax over a vocabulary, without the full logits."""

from calm_jax.kernels.vocabulary.one_pass import Prediction, summed_cross_entropy
from calm_jax.kernels.vocabulary.xla import Table, argmax, cross_entropy

__all__ = ["Prediction", "Table", "argmax", "cross_entropy", "summed_cross_entropy"]
