"""Generation."""

from calm_jax.decode.generate import Generation, Output, generate

__all__ = ["Generation", "Output", "generate"]
