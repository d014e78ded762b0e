"""Compiles paged attention with the real TPU and CUDA compilers, which need no accelerator."""

import functools

import jax
import pytest
from compilers import LOWERED, needs_cuda, needs_libtpu

from benchmarks.chips import compile_for
from calm_jax import PagedCache, paged_attention

CHIPS = [
    pytest.param("v5e", "tpu", marks=needs_libtpu),
    pytest.param("v6e", "tpu", marks=needs_libtpu),
    pytest.param("h100", "gpu", marks=needs_cuda),
]
EVERY_WIDTH = "exact", "k2v3", "k3v4", "k4v8", "k8v2", "k4v2-tokenwise"


def compiled(chip, implementation, kv, kv_heads, group, size, dtype="bfloat16"):
    dense = jax.ShapeDtypeStruct((8, 4096, kv_heads, size), dtype)
    cache = jax.eval_shape(functools.partial(PagedCache.from_dense, kv=kv), dense, dense)
    queries = jax.ShapeDtypeStruct((8, kv_heads * group, size), dtype)
    attention = functools.partial(paged_attention, implementation=implementation)
    program = compile_for(chip, attention, queries, *cache)
    assert LOWERED[implementation][1] in program.as_text()
    return program


@pytest.mark.parametrize(("chip", "implementation"), CHIPS)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kv", EVERY_WIDTH)
def test_every_bit_width(chip, implementation, size, kv):
    compiled(chip, implementation, kv, 8, 4, size)


@pytest.mark.parametrize(("chip", "implementation"), CHIPS[::2])
@pytest.mark.parametrize(
    "shape",
    [(4, 1, 32), (16, 1, 48), (16, 1, 96), (16, 1, 160), (3, 3, 64)],
)
def test_the_heads_of_the_presets_and_smollm2(chip, implementation, shape):
    compiled(chip, implementation, "k4v2", *shape)


@needs_libtpu
def test_float32_on_a_tpu():
    compiled("v5e", "tpu", "k4v2", 3, 3, 64, "float32")
