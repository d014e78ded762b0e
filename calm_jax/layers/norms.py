"""Normalisation, computed in float32 whatever the input's dtype."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float


def _unit_rms(x: Array, eps: float) -> Array:
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def standardize(x: Float[Array, "... width"]) -> Float[Array, "... width"]:
    """LayerNorm without parameters, in float32."""
    wide = x.astype(jnp.float32)
    return _unit_rms(wide - wide.mean(-1, keepdims=True), 1e-6)


class RmsNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.eps = eps

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return (_unit_rms(x.astype(jnp.float32), self.eps) * self.scale[...]).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return (standardize(x) * self.scale[...] + self.bias[...]).astype(x.dtype)
