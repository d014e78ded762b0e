"""Chooses an attention kernel, and runs it on each device's share."""

import functools
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calm_jax.core.mesh import cuda_generation, target_device
from calm_jax.core.sharding import map_shards
from calm_jax.kernels import trials
from calm_jax.kernels.dispatch import Operation

Implementation = Literal["xla", "splash", "cudnn"]

_AXES = ("batch", None, "features", None)


def causal_attention(
    q: Float[Array, "batch n heads d"],
    k: Float[Array, "batch n kv_heads d"],
    v: Float[Array, "batch n kv_heads d"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "batch n heads d"]:
    implementation = ATTENTION.choose(
        implementation, length=q.shape[1], dtype=q.dtype.name, head_size=q.shape[3]
    )
    if q.dtype == jnp.bfloat16 and 0 < cuda_generation(target_device()) < 8:  # which lacks it
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        return causal_attention(*wide, implementation=implementation).astype(q.dtype)
    kernel: Callable[..., Array]
    if implementation == "splash":
        from calm_jax.kernels.attention.tpu import splash_attention as kernel  # loads Pallas
    else:
        kernel = functools.partial(
            jax.nn.dot_product_attention, is_causal=True, implementation=implementation
        )
    return map_shards(kernel, (q, k, v), [_AXES] * 3, _AXES)


def _trial(dtype: str, head_size: int) -> trials.Job:
    length = trials.size(128, 2048)
    q, weights = (trials.normal(seed, (2, length, 8, head_size), dtype) for seed in (0, 1))
    k, v = (trials.normal(seed, (2, length, 4, head_size), dtype) for seed in (2, 3))

    def run(implementation: Implementation | Literal["reference"], *arrays: Array) -> PyTree:
        if implementation == "reference":
            return run("xla", *(x.astype(jnp.float32) for x in arrays))
        weights, *qkv = arrays
        attend = functools.partial(causal_attention, implementation=implementation)
        result, backward = jax.vjp(attend, *qkv)
        return result, backward(weights)

    return run, (weights, q, k, v)


ATTENTION: Operation[Implementation] = Operation("attention", get_args(Implementation), _trial)
