"""One decoding step of attention in each format of the cache, against dense attention."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from calm_jax._util.paths import several
from calm_jax._util.progress import progress
from calm_jax._util.results import Result, result
from calm_jax.cache import PagedCache
from calm_jax.core.types import compute_dtype
from calm_jax.errors import InputError
from calm_jax.kernels.paged_attention import paged_attention
from calm_jax.kernels.paged_attention.api import PAGED_ATTENTION, Implementation
from calm_jax.kernels.timing import CompiledTimes, compare
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import AttentionBench

DENSE = "dense"

_LENGTHS = [2**n for n in range(10, 16)]
_FORMATS = ["exact", "k8v8", "k4v4", "k4v2", "k3v3", "k2v2"]


@result
class AttentionRow(CompiledTimes):
    length: int
    kv: str
    implementation: str
    bytes: int
    speedup: float  # over dense attention


@result
class AttentionTimings(Result):
    device: str
    dtype: str
    shape: dict[str, int]
    repeats: int
    default_implementation: str
    rows: list[AttentionRow]


def _dense(queries: Array, keys: Float[Array, "batch kv_heads n d"], values: Array) -> Array:
    """Two products over unpaged arrays, laid out for them and with nothing to mask."""
    grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[-1]) * keys.shape[-1] ** -0.5
    scores = jnp.einsum("bhgd,bhnd->bhgn", grouped, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return jnp.einsum("bhgn,bhnd->bhgd", weights, values).reshape(queries.shape)


@called_with(AttentionBench)
def bench_attention(settings: AttentionBench) -> AttentionTimings:
    lengths = several(settings.lengths) or _LENGTHS
    if settings.heads % settings.kv_heads or not min(lengths):
        raise InputError("`kv_heads` must divide `heads`, and `lengths` start at 1.")
    dtype = compute_dtype(settings.dtype)
    rows = []
    with progress("Timing", len(lengths)) as advance:
        for length in lengths:
            rows += _at_length(settings, length, dtype)
            advance(1)
    sides = {name: getattr(settings, name) for name in ("heads", "kv_heads", "head_size")}
    return AttentionTimings(
        device=jax.devices()[0].device_kind,
        dtype=dtype.name,
        shape={"batch": settings.batch_size, **sides},
        repeats=settings.repeats,
        default_implementation=PAGED_ATTENTION.best(dtype=dtype.name, head_size=settings.head_size),
        rows=rows,
    )


def _at_length(settings: AttentionBench, length: int, dtype: jnp.dtype) -> list[AttentionRow]:
    batch, size, key = settings.batch_size, settings.head_size, jax.random.key(settings.seed)
    queries = jax.random.normal(jax.random.fold_in(key, 0), (batch, settings.heads, size), dtype)
    k, v = jax.random.normal(key, (2, batch, length, settings.kv_heads, size), dtype)
    formats = dict.fromkeys(several(settings.kv) or _FORMATS)
    caches = {DENSE: (k.swapaxes(1, 2), v.swapaxes(1, 2))}
    for kv in formats:
        caches[kv] = jax.jit(functools.partial(PagedCache.from_dense, kv=kv))(k, v)

    def run(kv: str, implementation: Implementation, queries: Array, caches: PyTree) -> Array:
        if kv == DENSE:
            return _dense(queries, *caches[kv])
        return paged_attention(queries, *caches[kv], implementation=implementation)

    tuned = PAGED_ATTENTION.available(dtype=dtype.name, head_size=size)[1:]
    forms: list[tuple[str, Implementation]] = [(DENSE, "xla")]
    forms += [(kv, name) for kv in formats for name in tuned]
    programs = {" ".join(form): functools.partial(run, *form) for form in forms}
    timed = compare(programs, (queries, caches), settings.repeats)
    return [
        AttentionRow(
            **times,
            length=length,
            kv=kv,
            implementation=implementation,
            bytes=sum(array.nbytes for array in jax.tree.leaves(caches[kv])),
            speedup=timed[f"{DENSE} xla"].seconds / times.seconds,
        )
        for (kv, implementation), times in zip(forms, timed.values(), strict=True)
    ]
