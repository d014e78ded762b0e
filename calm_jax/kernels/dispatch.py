"""Chooses each operation's implementation. One that is asked for by name runs or fails."""

from typing import Any

import jax
import jax.numpy as jnp

from calm_jax.core.mesh import cuda_generation, is_attached, target_device
from calm_jax.errors import InputError
from calm_jax.kernels import trust
from calm_jax.kernels.native import library

IMPLEMENTATIONS = {
    "attention": ("xla", "splash", "cudnn"),
    "decoding_loop": ("xla", "graph"),
    "energy_loss": ("reference", "xla", "tpu", "gpu"),
    "packed_matmul": ("reference", "xla", "cpu", "tpu", "gpu"),
    "paged_attention": ("reference", "xla", "cpu", "tpu", "gpu"),
}
GPU_HEAD_SIZES = range(16, 257, 16)  # whole steps of the tensor cores, in one warp's registers


def candidate(
    operation: str,
    device: Any = None,
    *,
    dtype: Any = jnp.bfloat16,
    head_size: int = 64,
    length: int = 2048,
    **_: Any,
) -> str:
    """The best implementation that is written for `device`, by default the one in use."""
    device, dtype = device or target_device(), jnp.dtype(dtype)
    generation = cuda_generation(device)
    if operation == "decoding_loop":
        return "graph" if generation else "xla"
    if operation == "attention":
        if device.platform == "tpu":
            return "splash" if length % 128 == 0 else "xla"
        fits = head_size % 8 == 0 and head_size <= (256 if generation >= 9 else 128)
        return "cudnn" if generation >= 8 and fits and dtype == jnp.bfloat16 else "xla"
    if device.platform == "tpu":
        return "xla" if operation == "packed_matmul" and dtype == jnp.float16 else "tpu"
    if "cpu" in IMPLEMENTATIONS[operation] and library.runs_on(device):
        return "cpu"
    if operation == "energy_loss":
        return "gpu" if generation >= 9 else "xla"
    fits = dtype == jnp.bfloat16 and head_size in GPU_HEAD_SIZES
    return "gpu" if generation >= _oldest_generation() and fits else "xla"


def _oldest_generation() -> int:
    """An older Mosaic GPU emits Hopper's instructions for Ampere, and LLVM ends the process."""
    return 8 if jax.__version_info__ >= (0, 11, 2) else 9


def available(operation: str, device: Any = None, **facts: Any) -> list[Any]:
    """Those that run on `device`, the best last."""
    plain = [name for name in ("reference", "xla") if name in IMPLEMENTATIONS[operation]]
    return list(dict.fromkeys([*plain, candidate(operation, device, **facts)]))


def choose(operation: str, asked: str | None = None, *, length: int = 2048, **facts: Any) -> Any:
    """An accelerator's kernel is used only once it has passed its trial with these `facts`."""
    if asked:
        if asked not in (known := IMPLEMENTATIONS[operation]):
            raise InputError(
                f"There is no implementation {asked!r}. Choose from {', '.join(known)}."
            )
        return asked
    best = candidate(operation, length=length, **facts)
    if best in ("xla", "cpu") or not is_attached(target_device()):
        return best
    return best if trust.passes(operation, best, **facts) else "xla"
