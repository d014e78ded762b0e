"""One step of attention over a paged cache, read in its packed form."""

from calm_jax.kernels.paged_attention.api import paged_attention

__all__ = ["paged_attention"]
