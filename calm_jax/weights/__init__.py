"""Formats in which a weight matrix can be held."""

from calm_jax.weights.base import Weight
from calm_jax.weights.dense import Dense
from calm_jax.weights.huffman import Huffman
from calm_jax.weights.lossless import Lossless
from calm_jax.weights.low_bit import LowBit
from calm_jax.weights.packed import Packed

__all__ = ["Dense", "Huffman", "Lossless", "LowBit", "Packed", "Weight"]
