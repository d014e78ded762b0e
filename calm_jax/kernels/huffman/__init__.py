"""Decodes many places of one Huffman-coded stream in lockstep."""

from calm_jax.kernels.huffman.xla import FIRST_LINK, MAX_BITS, decode, skip

__all__ = ["FIRST_LINK", "MAX_BITS", "decode", "skip"]
