"""One suite for every implementation. Pallas kernels run on their platform, else interpreted."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilers import LOWERED, lowers
from helpers import relative_error
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

from calm_jax import InputError
from calm_jax.kernels.packed_matmul import (
    LosslessCode,
    LowBitCode,
    available_implementations,
    gpu,
    packed_matmul,
    tpu,
    xla,
)


@pytest.fixture(params=["reference", "xla", "tpu", "gpu"])
def implementation(request):
    name = request.param
    with contextlib.ExitStack() as stack:

        def patch(*arguments):
            stack.enter_context(mock.patch.object(*arguments))

        # Several blocks along every axis, from small matrices.
        patch(xla, "_CPU_SLAB", 2**12)
        patch(tpu, "_MAX_OUTPUTS", 128)
        patch(tpu, "_MAX_ROWS", 16)
        patch(gpu, "_MAX_ROWS", 16)
        patch(gpu, "_BLOCKS", 6)
        if name not in available_implementations(jnp.bfloat16):
            params = InterpretGPUParams if name == "gpu" else pltpu.InterpretParams
            stack.enter_context(pltpu.force_tpu_interpret_mode(params(detect_races=True)))
            if name == "gpu" and jax.__version_info__ < (0, 11):
                # This interpreter knows no layouts, and multiplies only plain refs.
                patch(gpu, "_load", lambda ref: ref[...])
                patch(plgpu, "layout_cast", lambda x, _: x)
                patch(plgpu, "wgmma", functools.partial(through_memory, plgpu.wgmma))
        yield name


def through_memory(wgmma, total, left, right):
    stored = type(right)(right.ref, right.transforms[:-1])  # before it was transposed
    operands = left, stored[...].T

    def stage(*refs):
        for ref, operand in zip(refs, operands, strict=True):
            ref[...] = operand
        wgmma(total, *refs)

    pl.run_scoped(stage, *(plgpu.SMEM(x.shape, x.dtype) for x in operands))


def lossless(inputs, outputs):
    """A code and its matrix, with every kind of exponent and many runs that overflow."""
    rng = np.random.default_rng(0)
    spread = 2.0 ** rng.choice([0, -9, 3, -30], (inputs, outputs), p=[0.93, 0.04, 0.02, 0.01])
    matrix = (rng.normal(size=spread.shape) * spread).astype(jnp.bfloat16)
    code, lacking = LosslessCode.encode(matrix.view(np.uint16))
    assert 0 < lacking.mean() < 0.05
    return code, np.where(lacking, 0, np.float64(matrix))


def low_bit(bits, group_size, dtype, inputs, outputs):
    rng = np.random.default_rng(0)
    groups = np.arange(inputs) // group_size
    integers = rng.integers(2**bits, size=(inputs, outputs), dtype=np.uint8)
    zeros = rng.integers(2**bits, size=(groups[-1] + 1, outputs))
    scales = (2.0 ** rng.integers(-3, 3, zeros.shape)).astype(dtype)  # exact in any precision
    code = LowBitCode.encode(integers, scales, zeros, bits, group_size)
    return code, (integers - zeros[groups]) * np.float64(scales)[groups]


CASES = {
    "lossless": (19, functools.partial(lossless, 200, 136)),
    "lossless, one row": (1, functools.partial(lossless, 256, 40)),
    "2 bits": (3, functools.partial(low_bit, 2, 32, jnp.float16, 70, 24)),
    "3 bits": (1, functools.partial(low_bit, 3, 96, jnp.float32, 256, 130)),
    "4 bits": (17, functools.partial(low_bit, 4, 128, jnp.bfloat16, 576, 64)),
    "8 bits": (1, functools.partial(low_bit, 8, 256, jnp.bfloat16, 288, 8)),
}


@pytest.mark.parametrize("case", CASES)
def test_product(implementation, case):
    rows, make = CASES[case]
    code, matrix = make()
    dtype = jnp.bfloat16 if implementation == "gpu" or rows > 3 else jnp.float32
    x = np.random.default_rng(1).normal(size=(rows, len(matrix))).astype(dtype)
    result = packed_matmul(jnp.asarray(x), code, implementation=implementation)
    assert result.dtype == jnp.float32
    assert relative_error(result, np.float64(x) @ matrix) < 1e-6


@pytest.mark.parametrize("case", ["lossless", "3 bits"])
@pytest.mark.parametrize("name", LOWERED)
def test_kernels_lower_for_their_chips(case, name):
    code, matrix = CASES[case][1]()
    product = functools.partial(packed_matmul, implementation=name)
    assert lowers(name, product, jnp.ones((5, len(matrix)), jnp.bfloat16), code)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "expected"),
    [
        ("cpu", "", "float32", "xla"),
        ("tpu", "", "float32", "tpu"),
        ("gpu", "8.0", "bfloat16", "xla"),
        ("gpu", "9.0", "bfloat16", "gpu"),
        ("gpu", "9.0", "float32", "xla"),
        ("gpu", "10.0", "bfloat16", "xla"),
    ],
)
def test_choice_by_platform(platform, capability, dtype, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert available_implementations(jnp.dtype(dtype), device)[-1] == expected


def test_bad_arguments():
    code, _ = CASES["2 bits"][1]()
    with pytest.raises(InputError, match="Choose from"):
        packed_matmul(jnp.ones((1, 70)), code, implementation="cuda")
    with pytest.raises(InputError, match="bfloat16"):
        packed_matmul(jnp.ones((1, 70)), code, implementation="gpu")
    with pytest.raises(AssertionError, match="about 96"):
        packed_matmul(jnp.ones((1, 64)), code)
