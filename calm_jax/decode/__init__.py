"""Samplers, and the generation loop."""

from calm_jax.decode.generate import Generation, generate
from calm_jax.decode.temperature import Sample, sample_batch, sample_exact
from calm_jax.decode.transcript import Output

__all__ = ["Generation", "Output", "Sample", "generate", "sample_batch", "sample_exact"]
