"""The compiled CPU kernels: each instruction set, their memory accesses, and doing without."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codes_by_hand import low_bit
from helpers import relative_error, require_cpu_kernels

from calm_jax.kernels.native import build, library
from calm_jax.kernels.packed_matmul import LowBitCode, packed_matmul
from calm_jax.kernels.packed_matmul.tiles import in_tiles

pytestmark = pytest.mark.kernels

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _compiled():
    require_cpu_kernels()


def run(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def supported():
    return list(build.VARIANTS)[: library._open("portable").calm_supported_variants()]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """This build is also where the compiler's warnings are errors."""
    flags = "-Wall", "-Wextra", "-Werror", "-fsanitize=address", "-O1", "-g1"
    build.build(folder := tmp_path_factory.mktemp("sanitized"), supported(), flags)
    compiler = os.environ.get("CXX", "c++")
    runtime = (
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    return folder, {"LD_PRELOAD": " ".join(runtime), "ASAN_OPTIONS": "detect_leaks=0"}


@pytest.mark.parametrize("variant", build.VARIANTS)
@pytest.mark.parametrize("checked", [False, True], ids=["as installed", "AddressSanitizer"])
def test_odd_shapes(variant, checked, request):
    if variant not in supported():
        pytest.skip(f"This processor lacks {variant}.")
    if checked and sys.platform != "linux":
        pytest.skip("The sanitizer is preloaded in Linux's way.")
    folder, settings = request.getfixturevalue("sanitized") if checked else (build.FOLDER, {})
    done = run(HERE / "odd_shapes.py", folder, **settings, CALM_CPU_KERNELS=variant)
    assert (done.returncode, done.stdout.strip()) == (0, variant), done.stderr[-3000:]


@pytest.mark.parametrize("rows", [1, 2])
def test_the_largest_integers_do_not_overflow(rows):
    ones = np.ones((1, 3))
    code = LowBitCode.encode(np.full((1024, 3), 255), ones, 0 * ones, 8, 1024)
    for value in 32767.0, -32767.4, 32767.6, 1e-30, 1e30, 0.0:
        result = packed_matmul(jnp.full((rows, 1024), value), code, implementation="cpu")
        np.testing.assert_allclose(result, 1024 * 255 * value, rtol=2**-15)


def test_a_row_that_is_not_finite_spoils_itself_alone():
    code, matrix = low_bit(4, 32, jnp.float16, 64, 40)
    x = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float32)
    x[0, 5], x[1, 9] = np.inf, np.nan
    result = packed_matmul(x, code, implementation="cpu")
    assert np.isnan(result[:2]).all()
    assert relative_error(result[2], x[2] @ matrix) < 1e-4


def test_a_low_bit_row_does_not_depend_on_its_neighbours_or_on_other_callers():
    code = in_tiles(low_bit(4, 96, jnp.bfloat16, 600, 500)[0], library.kernels().tile)
    x = np.random.default_rng(0).normal(size=(200, 600)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda row: np.asarray(packed_matmul(row[None], code)[0]), x))
    np.testing.assert_array_equal(packed_matmul(x, code), alone)


def test_arrays_that_do_not_fit_together_never_reach_the_kernel():
    code, _ = low_bit(4, 32, jnp.float32, 96, 8)
    short = jax.tree.map(lambda a: a[:2] if a.dtype == np.uint8 else a, code)
    with pytest.raises(AssertionError, match="shape"):
        packed_matmul(jnp.ones((1, 96)), short, implementation="cpu")


def test_doctor_says_which_kernels_are_in_use(calm):
    result = calm("doctor")
    assert result["cpu_kernels"] == library.kernels().variant
    assert result["kernels"]["packed_matmul"] == result["kernels"]["paged_attention"] == "cpu"
    without = json.loads(run("-m", "calm_jax", "doctor", "--json", CALM_CPU_KERNELS="off").stdout)
    assert (without["cpu_kernels"], without["kernels"]["packed_matmul"]) == (None, "xla")
