"""How tests reach an accelerator's kernel without the accelerator."""

import contextlib
import importlib.util
from unittest import mock

import jax
import ptx
import pytest
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax.experimental.pallas import tpu as pltpu

from calm_jax.kernels import dispatch

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs libtpu: make test-tpu-compiler"
)
needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs CUDA: make test-gpu-compiler"
)

LOWERED = {"gpu": ("cuda", "mosaic_gpu"), "tpu": ("tpu", "tpu_custom_call")}


# "ptx" is the GPU kernel again, as CUDA's compiler receives it, on the emulator.
FORMS = "reference", "xla", "cpu", "tpu", "gpu", pytest.param("ptx", marks=needs_cuda)


def stand_in(form, operation, gpu_module):
    """A context in which a kernel runs on its own chip if that is here, and else without it."""
    best = dispatch.candidate(operation)
    if form == "ptx":
        if best == "gpu":
            pytest.skip("The card runs it.")
        return mock.patch.object(gpu_module, "launch", ptx.launch)
    if form not in LOWERED or form == best:
        return contextlib.nullcontext()
    params = InterpretGPUParams if form == "gpu" else pltpu.InterpretParams
    return pltpu.force_tpu_interpret_mode(params(detect_races=True))


def lowers(implementation, function, *arguments):
    """Whether it becomes a call of a kernel. That needs neither compiler."""
    platform, call = LOWERED[implementation]
    traced = jax.jit(function).trace(*arguments)
    return call in traced.lower(lowering_platforms=(platform,)).as_text()
