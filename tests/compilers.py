"""Accelerators to compile for, which need not be attached."""

import functools
import importlib.util

import jax
import pytest
from jax.experimental import topologies

needs_libtpu = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs libtpu: make test-tpu-compiler"
)
needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs CUDA: make test-gpu-compiler"
)

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
  device_memory_size: 84978434048 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
"""


@functools.cache
def device(name):
    """One chip: "h100", or a TPU generation such as "v5e"."""
    if name == "h100":
        options = {"target_config": _H100, "topology": "1x1x2"}
        return topologies.get_topology_desc("h100", "cuda", **options).devices[0]
    return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[0]


def compile_for(name, function, *arguments, **options):
    """`function`, compiled for arguments with these shapes."""
    placed = jax.NamedSharding(jax.sharding.Mesh([device(name)], ("chip",)), jax.P())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed), arguments
    )
    return jax.jit(function, **options).lower(*shapes).compile()


LOWERED = {"gpu": ("cuda", "mosaic_gpu"), "tpu": ("tpu", "tpu_custom_call")}


def lowers(implementation, function, *arguments):
    """Whether it becomes a call of a kernel. That needs neither compiler."""
    platform, call = LOWERED[implementation]
    traced = jax.jit(function).trace(*arguments)
    return call in traced.lower(lowering_platforms=(platform,)).as_text()
