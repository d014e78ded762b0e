"""Text and tokens, without JAX."""
