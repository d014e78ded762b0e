"""Chooses an attention kernel, and runs it on each device's share."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from calm_jax.core.mesh import cuda_generation, target_device
from calm_jax.core.sharding import map_shards

Implementation = Literal["xla", "splash", "cudnn"]

_AXES = ("batch", None, "features", None)


def best_implementation(
    length: int, head_size: int, dtype: Any, device: Any = None
) -> Implementation:
    """A kernel that never stores the scores, where the device and the shapes allow one."""
    device = device or target_device()
    if device.platform == "tpu" and length % 128 == 0:
        return "splash"
    generation = cuda_generation(device)
    fits = head_size % 8 == 0 and head_size <= (256 if generation >= 9 else 128)
    return "cudnn" if generation >= 8 and fits and dtype == jnp.bfloat16 else "xla"


def causal_attention(
    q: Float[Array, "batch n heads d"],
    k: Float[Array, "batch n kv_heads d"],
    v: Float[Array, "batch n kv_heads d"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "batch n heads d"]:
    implementation = implementation or best_implementation(q.shape[1], q.shape[3], q.dtype)
    kernel: Any = functools.partial(
        jax.nn.dot_product_attention, is_causal=True, implementation=implementation
    )
    if implementation == "splash":
        from calm_jax.kernels.attention.tpu import splash_attention as kernel  # loads Pallas
    return map_shards(kernel, (q, k, v), [_AXES] * 3, _AXES)
