"""Formats in which a weight matrix can be held."""

from calm_jax.weights.base import Weight
from calm_jax.weights.dense import Dense

__all__ = ["Dense", "Weight"]
