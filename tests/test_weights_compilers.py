"""Compiles for TPUs and an H100 with their real compilers, which need no chip."""

import functools

import jax
import jax.numpy as jnp
import pytest
from compilers import compile_for, needs_cuda, needs_libtpu

from calm_jax.kernels.packed_matmul import LosslessCode, LowBitCode, packed_matmul
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS

CHIPS = [
    *(pytest.param(name, marks=needs_libtpu) for name in ("v5e", "v6e")),
    pytest.param("h100", marks=needs_cuda),
]


def abstract_code(bits, inputs, outputs):
    def array(per_row, dtype=jnp.int32):
        return jax.ShapeDtypeStruct((-(-inputs // per_row), outputs), dtype)

    if bits == "lossless":
        return LosslessCode(array(4), (array(32),) * 3, array(128), array(inputs, jnp.uint8))
    scales = array(128, jnp.float16 if bits == 3 else jnp.bfloat16)
    planes = tuple(array(32 // width) for width in WIDTHS[bits])
    return LowBitCode(planes, scales, array(128, jnp.uint8), bits, 128)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("bits", "rows", "inputs", "outputs"),
    [
        ("lossless", 1, 576, 1536),
        ("lossless", 16, 512, 128_257),
        ("lossless", 2048, 28_672, 8192),
        (2, 3, 64, 24),
        (3, 16, 2752, 1024),
        (4, 1, 4096, 4096),
        (4, 2048, 28_672, 8192),
        (8, 200, 576, 49_152),
    ],
)
def test_product(chip, bits, rows, inputs, outputs):
    name, call = ("gpu", "mosaic_gpu") if chip == "h100" else ("tpu", "tpu_custom_call")
    product = functools.partial(packed_matmul, implementation=name)
    for dtype in [jnp.bfloat16, jnp.float32][: 1 + (name == "tpu" and rows < 8)]:
        x = jax.ShapeDtypeStruct((rows, inputs), dtype)
        compiled = compile_for(chip, product, x, abstract_code(bits, inputs, outputs))
        assert call in compiled.as_text()
