"""One suite for every implementation. Pallas kernels run on their platform, else interpreted."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codes_by_hand import bfloat16, lossless, low_bit, on_16_bits
from compilers import FORMS, LOWERED, lowers, stand_in
from helpers import relative_error, require_cpu_kernels

from calm_jax import InputError
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul import (
    PACKED_MATMUL,
    LowBitCode,
    gpu,
    packed_matmul,
    tpu,
    xla,
)
from calm_jax.kernels.packed_matmul.tiles import in_tiles

pytestmark = pytest.mark.kernels


@pytest.fixture(params=FORMS)
def implementation(request, monkeypatch):
    # Several blocks along every axis, from small matrices.
    monkeypatch.setattr(xla, "_CPU_SLAB", 2**12)
    monkeypatch.setattr(tpu, "_MAX_OUTPUTS", 128)
    monkeypatch.setattr(tpu, "_MAX_ROWS", 16)
    monkeypatch.setattr(gpu, "_MAX_ROWS", 16)
    monkeypatch.setattr(gpu, "_BLOCKS", 6)
    if request.param == "cpu":
        require_cpu_kernels()
    with stand_in(request.param, "packed_matmul", gpu):
        yield request.param.replace("ptx", "gpu")


CASES = {
    "lossless": (19, functools.partial(lossless, 200, 136)),
    "lossless, one row": (1, functools.partial(lossless, 256, 40)),
    "bfloat16": (5, functools.partial(bfloat16, 70, 40)),
    "bfloat16, one row": (1, functools.partial(bfloat16, 96, 33)),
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
    rounds = implementation == "cpu" and isinstance(code, LowBitCode)
    assert relative_error(result, (on_16_bits(x) if rounds else np.float64(x)) @ matrix) < 1e-6


@pytest.mark.parametrize("case", ["lossless", "3 bits", "4 bits"])
def test_a_code_in_tiles_is_the_same_matrix_in_the_same_bytes(case):
    code, matrix = CASES[case][1]()
    tiled, ids = in_tiles(code, 48), np.array([matrix.shape[1] - 1, 0, 49])
    for before, after, back in zip(
        *map(jax.tree.leaves, (code, tiled, in_tiles(tiled, 0))), strict=True
    ):
        assert after.nbytes == before.nbytes
        np.testing.assert_array_equal(back, before)
    taken = jax.jit(lambda code: xla.expand(xla.take_outputs(code, ids)))(tiled)
    np.testing.assert_array_equal(taken[: len(matrix)], matrix[:, ids])
    x = np.ones((2, len(matrix)), np.float32)
    assert relative_error(packed_matmul(x, tiled, implementation="xla"), x @ matrix) < 1e-6


@pytest.mark.parametrize("case", ["lossless", "3 bits"])
@pytest.mark.parametrize("name", LOWERED)
def test_kernels_lower_for_their_chips(case, name):
    code, matrix = CASES[case][1]()
    product = functools.partial(packed_matmul, implementation=name)
    assert lowers(name, product, jnp.ones((5, len(matrix)), jnp.bfloat16), code)


@pytest.mark.parametrize(
    ("platform", "capability", "dtype", "expected"),
    [
        ("cpu", "", "float32", "cpu" if library.kernels().variant else "xla"),
        ("tpu", "", "float32", "tpu"),
        ("gpu", "7.5", "bfloat16", "xla"),
        ("gpu", "8.0", "bfloat16", "gpu" if jax.__version_info__ >= (0, 11, 2) else "xla"),
        ("gpu", "9.0", "bfloat16", "gpu"),
        ("gpu", "9.0", "float32", "xla"),
        ("gpu", "10.0", "bfloat16", "gpu"),
    ],
)
def test_choice_by_platform(platform, capability, dtype, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert PACKED_MATMUL.best(device, dtype=dtype) == expected


def test_the_gpu_kernel_takes_no_rows():
    code, _ = CASES["2 bits"][1]()
    assert packed_matmul(jnp.ones((0, 70), jnp.bfloat16), code, implementation="gpu").shape == (
        0,
        24,
    )


def test_bad_arguments():
    code, _ = CASES["2 bits"][1]()
    with pytest.raises(InputError, match="Choose from"):
        packed_matmul(jnp.ones((1, 70)), code, implementation="cuda")
    with pytest.raises(InputError, match="bfloat16"):
        packed_matmul(jnp.ones((1, 70)), code, implementation="gpu")
    with pytest.raises(AssertionError, match="about 96"):
        packed_matmul(jnp.ones((1, 64)), code)
