"""Checks this machine's devices and kernels."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections.abc import Callable, Iterator

import jax

from calm_jax import __version__
from calm_jax._util.progress import progress
from calm_jax._util.results import Result, result
from calm_jax.core.types import compute_dtype
from calm_jax.kernels import trust
from calm_jax.kernels.attention.api import ATTENTION
from calm_jax.kernels.decoding_loop import DECODING_LOOP
from calm_jax.kernels.energy_loss.api import ENERGY_LOSS
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul.api import PACKED_MATMUL
from calm_jax.kernels.paged_attention.api import PAGED_ATTENTION
from calm_jax.kernels.paged_attention.pages import Codec

_LIBRARIES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tokenizers"


@result
class DeviceCheck(Result):
    """What `check_device` finds.

    Attributes:
        kernels: The implementation in use for each operation.
        checks: Each trial's `error`, `speedup` and any `fault`.
        cpu_kernels: The instruction set of the CPU's kernels, or None if they are not in use.
        kernel_error: The energy loss's error against its reference.
        ok: False if a kernel is wrong or does not run.
    """

    platform: str
    device: str
    devices: int
    dtype: str
    kernels: dict[str, str]
    checks: list[trust.Check]
    cpu_kernels: str | None
    why_no_cpu_kernels: str | None = dataclasses.field(repr=False)
    kernel_error: float | None
    ok: bool
    versions: dict[str, str]


def check_device() -> DeviceCheck:
    """Tries every kernel that this device would use, as `calm doctor` does.

    Each runs against its reference, with its gradients, and is timed against its XLA form. Later
    jobs go by these verdicts.

    Example:
        ```python
        assert calm_jax.check_device().ok
        ```
    """
    dtype = compute_dtype().name
    cases = list(_cases(dtype))
    checks = []
    trust.forget()
    with progress("Trying the kernels", len(cases)) as advance:
        for case in cases:
            checks.append(case())
            advance(1)
    first = {check.name: check for check in reversed(checks)}
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    versions = {name: installed[name] for name in _LIBRARIES if name in installed}
    device, native = jax.devices()[0], library.kernels()
    return DeviceCheck(
        platform=device.platform,
        device=device.device_kind,
        devices=jax.device_count(),
        dtype=dtype,
        kernels={name: _in_use(check) for name, check in first.items()},
        checks=checks,
        cpu_kernels=native.variant,
        why_no_cpu_kernels=native.why_not,
        kernel_error=first["energy_loss"].error,
        ok=all(not check.fault or check.fault.startswith("runs at") for check in checks),
        versions={"python": platform.python_version(), "calm-jax": __version__, **versions},
    )


def _in_use(check: trust.Check) -> str:
    """Only an accelerator's kernel gives way by itself."""
    return "xla" if check.fault and check.implementation != "cpu" else check.implementation


def _cases(dtype: str) -> Iterator[Callable[[], trust.Check]]:
    yield functools.partial(ENERGY_LOSS.check, latent_size=128)
    yield functools.partial(ATTENTION.check, dtype=dtype, head_size=64)
    for bits in 4, 8, None:
        yield functools.partial(PACKED_MATMUL.check, dtype=dtype, bits=bits)
    for k, v in (Codec(), Codec()), (Codec(4, by_channel=True), Codec(2)):
        yield functools.partial(PAGED_ATTENTION.check, dtype=dtype, head_size=64, keys=k, values=v)
    if DECODING_LOOP.best() != "xla":
        yield functools.partial(DECODING_LOOP.check, dtype=dtype)
