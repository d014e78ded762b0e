"""Checks this machine's devices and kernels."""

import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any

import jax

from calm_jax import __version__
from calm_jax._util.progress import progress
from calm_jax._util.results import LooseResult
from calm_jax.core.types import compute_dtype
from calm_jax.kernels import dispatch, trust
from calm_jax.kernels.native import library
from calm_jax.kernels.paged_attention.pages import Codec

_LIBRARIES = "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "tokenizers"


def check_device() -> LooseResult:
    """Tries every kernel that this device would use, as `calm doctor` does.

    Each runs against its reference, with its gradients, and is timed against its XLA form. Later
    jobs go by these verdicts.

    Returns:
        `checks`, with each trial's `error`, `speedup` and any `fault`; `kernels`, with the
        implementations in use; and `ok`, which is false if one is wrong or does not run.

    Example:
        ```python
        assert calm_jax.check_device().ok
        ```
    """
    dtype, cases, checks = compute_dtype().name, list(_cases(compute_dtype().name)), []
    trust.forget()
    with progress("Trying the kernels", len(cases)) as advance:
        for operation, facts in cases:
            checks.append(trust.check(operation, dispatch.candidate(operation, **facts), **facts))
            advance(1)
    first = {check.name: check for check in reversed(checks)}
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    versions = {name: installed[name] for name in _LIBRARIES if name in installed}
    device, native = jax.devices()[0], library.kernels()
    return LooseResult(
        {
            "platform": device.platform,
            "device": device.device_kind,
            "devices": jax.device_count(),
            "dtype": dtype,
            "kernels": {name: _in_use(check) for name, check in first.items()},
            "checks": [check._asdict() for check in checks],
            "cpu_kernels": native.variant,
            "kernel_error": first["energy_loss"].error,
            "ok": all(not check.fault or check.fault.startswith("runs at") for check in checks),
            "versions": {"python": platform.python_version(), "calm-jax": __version__, **versions},
        },
        why_no_cpu_kernels=native.why_not,
    )


def _in_use(check: trust.Check) -> str:
    """Only an accelerator's kernel gives way by itself."""
    return "xla" if check.fault and check.implementation != "cpu" else check.implementation


def _cases(dtype: str) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "energy_loss", {"latent_size": 128}
    yield "attention", {"dtype": dtype, "head_size": 64}
    for bits in 4, 8, None:
        yield "packed_matmul", {"dtype": dtype, "bits": bits}
    for keys, values in (Codec(), Codec()), (Codec(4, by_channel=True), Codec(2)):
        yield "paged_attention", {"dtype": dtype, "head_size": 64, "keys": keys, "values": values}
    if dispatch.candidate("decoding_loop") != "xla":
        yield "decoding_loop", {"dtype": dtype}
