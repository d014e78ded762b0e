"""Compiles for an H100 with the real CUDA compiler, and no GPU. Run by `make test-gpu-compiler`."""

import jax
import pytest
from compilers import compile_for, needs_cuda

from calm_jax import energy_loss

pytestmark = needs_cuda


@pytest.mark.parametrize("noise", [(100, 128), (100, 2048, 128)])
def test_energy_loss(noise):
    def total(*arrays):
        return energy_loss(*arrays, implementation="gpu").sum()

    shapes = (8, 2048, 128), (2048, 128), (2048, 128), noise
    arrays = [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]
    assert "mosaic_gpu" in compile_for("h100", jax.grad(total), *arrays).as_text()
