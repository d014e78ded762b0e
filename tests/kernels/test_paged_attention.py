"""One suite for every implementation. Pallas kernels run on their platform, else interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilers import FORMS, LOWERED, lowers, stand_in
from helpers import relative_error, require_cpu_kernels
from kv_by_hand import attention_by_hand

from calm_jax import InputError, PagedCache, paged_attention
from calm_jax.kernels.paged_attention import gpu

pytestmark = pytest.mark.kernels


@pytest.fixture(params=FORMS)
def implementation(request, monkeypatch):
    monkeypatch.setattr(gpu, "_PAGES_PER_SPLIT", 5)  # several splits, from short sequences
    if request.param == "cpu":
        require_cpu_kernels()
    with stand_in(request.param, "paged_attention", gpu), jax.default_matmul_precision("highest"):
        yield request.param.replace("ptx", "gpu")


@functools.cache
def problem(kv, lengths, kv_heads, group, size, dtype):
    """Queries, a cache with its pages shuffled, and the attention that they should give."""
    rng = np.random.default_rng(0)
    k, v = rng.normal(size=(2, len(lengths), max(lengths), kv_heads, size)).astype(dtype)
    q = rng.normal(size=(len(lengths), kv_heads * group, size)).astype(dtype)

    @jax.jit
    def build(k, v):
        cache = PagedCache.from_dense(k, v, np.array(lengths), kv=kv)
        order = rng.permutation(cache.table.size)
        moved = (pages.put(order, pages.take(np.arange(len(order)))) for pages in cache[:2])
        return PagedCache(*moved, order.reshape(cache.table.shape), cache.lengths)

    expected = [attention_by_hand(q[i], k[i, :n], v[i, :n], kv) for i, n in enumerate(lengths)]
    return q, build(k, v), np.array(expected)


@pytest.mark.parametrize(
    ("kv", "lengths", "kv_heads", "group", "size", "dtype"),
    [
        ("exact", (0, 33, 150), 2, 1, 32, "float32"),
        ("k4v2", (31, 64, 170), 2, 3, 64, "float32"),
        ("k3v8-r64", (1, 127), 2, 2, 48, "float32"),
        ("k2v3-tokenwise", (32, 70), 1, 1, 160, "float32"),
        ("k8v4", (100,), 1, 4, 96, "bfloat16"),
        ("exact", (330, 40), 1, 9, 16, "bfloat16"),
    ],
)
def test_against_numpy(implementation, kv, lengths, kv_heads, group, size, dtype):
    dtype = "bfloat16" if implementation == "gpu" else dtype
    attention = jax.jit(functools.partial(paged_attention, implementation=implementation))
    queries, cache, expected = problem(kv, lengths, kv_heads, group, size, jnp.dtype(dtype))
    result = attention(queries, *cache)
    assert result.dtype == dtype
    for actual, wanted in zip(result, expected, strict=True):
        assert relative_error(actual, wanted) < (1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("kv", ["exact", "k4v2", "k3v8-tokenwise"])
@pytest.mark.parametrize("name", LOWERED)
def test_kernels_lower_for_their_chips(kv, name):
    x = jnp.zeros((2, 256, 2, 64), "bfloat16")

    def run(x):
        return paged_attention(x[:, 0], *PagedCache.from_dense(x, x, kv=kv), implementation=name)

    assert lowers(name, run, x)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Pallas kernels have no derivative")
def test_the_default_on_a_cpu_has_a_forward_derivative():
    queries, cache, _ = problem("k4v2", (31, 64, 170), 2, 3, 64, jnp.dtype("float32"))

    def derivative(implementation):
        attend = functools.partial(paged_attention, implementation=implementation)
        return jax.jit(lambda q: jax.jvp(lambda q: attend(q, *cache), [q], [q[::-1]]))(queries)[1]

    assert relative_error(derivative(None), derivative("reference")) < 1e-5


def test_bad_arguments_are_named():
    cache = jax.eval_shape(PagedCache.from_dense, *[jnp.zeros((1, 5, 2, 6))] * 2)
    for heads, implementation, message in [
        (3, None, "3 query heads .* 2 KV heads"),
        (2, "cuda", "no implementation 'cuda'"),
        (2, "gpu", "16 divides, not float32 and 6"),
    ]:
        with pytest.raises(InputError, match=message):
            paged_attention(jnp.zeros((1, heads, 6)), *cache, implementation=implementation)
