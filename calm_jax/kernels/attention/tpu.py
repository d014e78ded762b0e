"""JAX's splash attention, in our layout."""

import math

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jaxtyping import Array


def splash_attention(q: Array, k: Array, v: Array) -> Array:
    _, length, heads, size = q.shape
    block = math.gcd(length, 512)
    names = "q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([splash.CausalMask((length, length))] * heads),
        block_sizes=splash.BlockSizes(**{f"block_{name}": block for name in names}),  # type: ignore[arg-type]
    )
    by_head = (x.swapaxes(1, 2) for x in (q * size**-0.5, k, v))  # splash does not scale
    return jax.vmap(kernel)(*by_head).swapaxes(1, 2)
