"""One decoding step of attention in each format of the cache, against dense attention."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from calm_jax._util.progress import progress
from calm_jax.bench.timing import compare
from calm_jax.cache import PagedCache
from calm_jax.kernels.paged_attention import paged_attention
from calm_jax.kernels.paged_attention.api import available_implementations

DENSE = "dense"


def _dense(queries: Array, keys: Float[Array, "batch kv_heads n d"], values: Array) -> Array:
    """Two products over unpaged arrays, laid out for them and with nothing to mask."""
    grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[-1]) * keys.shape[-1] ** -0.5
    scores = jnp.einsum("bhgd,bhnd->bhgn", grouped, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return jnp.einsum("bhgn,bhnd->bhgd", weights, values).reshape(queries.shape)


def bench_attention(
    *,
    lengths: Sequence[int],
    formats: Sequence[str],
    shape: dict[str, int],
    dtype: DTypeLike,
    repeats: int,
    seed: int,
) -> dict[str, Any]:
    """`shape` has batch, heads, kv_heads and head_size. A speed-up is over dense attention."""
    rows = []
    with progress("Timing", len(lengths)) as advance:
        for length in lengths:
            rows += _at_length(length, formats, dtype, repeats, jax.random.key(seed), **shape)
            advance(1)
    return {
        "device": jax.devices()[0].device_kind,
        "dtype": jnp.dtype(dtype).name,
        "shape": shape,
        "repeats": repeats,
        "default_implementation": available_implementations(dtype, shape["head_size"])[-1],
        "rows": rows,
    }


def _at_length(
    length: int,
    formats: Sequence[str],
    dtype: DTypeLike,
    repeats: int,
    key: Array,
    *,
    batch: int,
    heads: int,
    kv_heads: int,
    head_size: int,
) -> list[dict[str, Any]]:
    queries = jax.random.normal(jax.random.fold_in(key, 0), (batch, heads, head_size), dtype)
    k, v = jax.random.normal(key, (2, batch, length, kv_heads, head_size), dtype)
    caches: dict[str, Any] = {DENSE: (k.swapaxes(1, 2), v.swapaxes(1, 2))}
    for kv in formats:
        caches[kv] = jax.jit(functools.partial(PagedCache.from_dense, kv=kv))(k, v)

    def run(kv: str, implementation: Any, queries: Array, caches: dict[str, Any]) -> Array:
        if kv == DENSE:
            return _dense(queries, *caches[kv])
        return paged_attention(queries, *caches[kv], implementation=implementation)

    tuned = [name for name in available_implementations(dtype, head_size) if name != "reference"]
    forms = [(DENSE, "xla"), *((kv, name) for kv in formats for name in tuned)]
    programs = {" ".join(form): functools.partial(run, *form) for form in forms}
    timed = compare(programs, (queries, caches), repeats)
    return [
        {
            "length": length,
            "kv": kv,
            "implementation": implementation,
            "bytes": sum(array.nbytes for array in jax.tree.leaves(caches[kv])),
            "speedup": timed[f"{DENSE} xla"]["seconds"] / times["seconds"],
            **times,
        }
        for (kv, implementation), times in zip(forms, timed.values(), strict=True)
    ]
