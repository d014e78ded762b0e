"""Tries an accelerator's kernel before its first use, and remembers the verdict."""

import concurrent.futures
import contextlib
import functools
import json
import os
from collections.abc import Callable
from typing import TypeVar, Unpack

import jax
import numpy as np

from calm_jax import __version__
from calm_jax._store.digests import digest_of
from calm_jax._store.storage import make_folder, write_atomically
from calm_jax._util.paths import Path, cache_folder
from calm_jax._util.progress import stderr, warn
from calm_jax._util.results import Result, result
from calm_jax.core.hosts import on_every_host
from calm_jax.errors import InputError
from calm_jax.kernels import rehearsal
from calm_jax.kernels.trials import Facts, Trial, measure

SETTING = "CALM_KERNELS"  # "check", "trust" for no trials, or "xla" for no kernels

_SLOWEST = 0.95  # of the XLA form's speed, which leaves room for the clock's noise

Outcome = TypeVar("Outcome")


@result
class Check(Result):
    name: str
    implementation: str
    case: str
    error: float | None  # relative to the reference, and the largest of all results and gradients
    speedup: float | None  # over the XLA form
    fault: str | None  # why it gives way to that form
    seconds: float | None


@functools.cache
def passes(operation: str, trial: Trial, implementation: str, **facts: Unpack[Facts]) -> bool:
    """On every host. All hosts must ask, as they do when they trace the same program."""
    setting = os.environ.get(SETTING, "check").strip().lower()
    if setting not in ("check", "trust", "xla"):
        raise InputError(f"{SETTING} is check, trust or xla, not {setting!r}.")
    if setting != "check":
        return setting == "trust"

    def fault() -> str | None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return json.loads(_record(operation, implementation, facts).read_bytes())["fault"]
        stderr.print(f"Trying the {implementation} kernel of {operation}, once.", style="dim")
        return check(operation, trial, implementation, facts).fault

    faults = [found for found in _outside_any_trace(lambda: on_every_host(fault)) if found]
    if faults:
        warn(
            f"The {implementation} kernel of {operation} {faults[0]}, so its XLA form is used. "
            "`calm doctor` tries it again."
        )
    return not faults


def check(operation: str, trial: Trial, implementation: str, facts: Facts) -> Check:
    """Tries it now, and records the verdict on an accelerator's kernel."""
    is_optional = implementation not in ("xla", "cpu")
    job = functools.partial(measure, trial, implementation, facts)
    error = speedup = seconds = fault = None
    try:
        harm = rehearsal.harm_of(job) if _is_rehearsed(implementation) else None
        if harm:
            raise RuntimeError(f"it {harm}")
        error, speedup, seconds = _outside_any_trace(job)
    except Exception as failure:  # a compiler can raise anything
        cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
        fault = f"does not run ({cause})"
    else:
        if not error <= _tolerance(facts):
            fault = f"is off its reference by {error:.2g}"
        elif speedup < _SLOWEST and is_optional:
            fault = f"runs at {speedup:.2f} times the XLA form's speed"
    verdict = Check(
        name=operation,
        implementation=implementation,
        case=_case(facts),
        error=error if error is not None and np.isfinite(error) else None,
        speedup=speedup,
        fault=fault,
        seconds=seconds,
    )
    if is_optional and "RESOURCE_EXHAUSTED: Out" not in str(fault):
        with contextlib.suppress(OSError):  # without a record it is tried again next time
            path = _record(operation, implementation, facts)
            make_folder(path.parent)
            write_atomically(path, json.dumps(verdict))
    return verdict


def _case(facts: Facts) -> str:
    sizes = {name: getattr(value, "bits", value) for name, value in facts.items()}
    return ", ".join(f"{name} {size or 'exact'}" for name, size in sizes.items() if name != "dtype")


def forget() -> None:
    """So that each kernel is tried again."""
    passes.cache_clear()
    for path in (cache_folder() / "kernels").glob("*.json"):
        path.unlink(missing_ok=True)


def _is_rehearsed(implementation: str) -> bool:
    """A TPU admits only one process."""
    return implementation in ("gpu", "graph") and jax.default_backend() == "gpu"


def _tolerance(facts: Facts) -> float:
    return 2e-3 if facts.get("dtype", "float32") == "float32" else 3e-2


def _outside_any_trace(function: Callable[[], Outcome]) -> Outcome:
    """A kernel is chosen while a program is traced, and JAX keeps traces and meshes by thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _record(operation: str, implementation: str, facts: Facts) -> Path:
    device = jax.local_devices()[0]
    versions = device.device_kind, device.client.platform_version, jax.__version__, __version__
    key = repr((operation, implementation, sorted(facts.items()), versions))
    return cache_folder() / "kernels" / f"{digest_of(key, 16)}.json"
