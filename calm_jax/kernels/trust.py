"""Tries an accelerator's kernel before its first use, and remembers the verdict."""

import concurrent.futures
import contextlib
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from calm_jax import __version__
from calm_jax._store.digests import digest_of
from calm_jax._store.storage import make_folder, write_atomically
from calm_jax._util.paths import Path, cache_folder
from calm_jax._util.progress import stderr, warn
from calm_jax.core.hosts import on_every_host
from calm_jax.core.types import exact_products
from calm_jax.errors import InputError
from calm_jax.kernels import graphs, rehearsal

SETTING = "CALM_KERNELS"  # "check", "trust" for no trials, or "xla" for no kernels

_SLOWEST = 0.95  # of the XLA form's speed, which leaves room for the clock's noise
_ROUNDS, _CALLS = 5, 10


class Check(NamedTuple):
    name: str
    implementation: str
    case: str
    error: float | None  # relative to the reference, and the largest of all results and gradients
    speedup: float | None  # over the XLA form
    fault: str | None  # why it gives way to that form
    seconds: float | None = None


@functools.cache
def passes(operation: str, implementation: str, **facts: Any) -> bool:
    """On every host. All hosts must ask, as they do when they trace the same program."""
    if (setting := os.environ.get(SETTING, "check").strip().lower()) not in (
        "check",
        "trust",
        "xla",
    ):
        raise InputError(f"{SETTING} is check, trust or xla, not {setting!r}.")
    if setting != "check":
        return setting == "trust"

    def fault() -> str | None:
        with contextlib.suppress(OSError, ValueError, KeyError):
            return json.loads(_record(operation, implementation, facts).read_bytes())["fault"]
        stderr.print(f"Trying the {implementation} kernel of {operation}, once.", style="dim")
        return check(operation, implementation, **facts).fault

    if found := next(filter(None, _outside_any_trace(on_every_host, fault)), None):
        warn(
            f"The {implementation} kernel of {operation} {found}, so its XLA form is used. "
            "`calm doctor` tries it again."
        )
    return not found


def check(operation: str, implementation: str, **facts: Any) -> Check:
    """Runs it against its reference and times it, on this host's first device."""
    sizes = {name: getattr(value, "bits", value) for name, value in facts.items()}
    case = ", ".join(f"{name} {size or 'exact'}" for name, size in sizes.items() if name != "dtype")
    measure = functools.partial(_measure, operation, implementation, facts)
    try:
        if _is_rehearsed(implementation):
            _require_harmless(measure)
        error, speedup, seconds = _outside_any_trace(measure)
    except Exception as failure:  # a compiler can raise anything
        cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:200]
        result = Check(operation, implementation, case, None, None, f"does not run ({cause})")
    else:
        result = Check(operation, implementation, case, error, speedup, None, seconds)
        if not error <= _tolerance(facts):
            shown = error if np.isfinite(error) else None
            result = result._replace(error=shown, fault=f"is off its reference by {error:.2g}")
        elif speedup < _SLOWEST and implementation not in ("xla", "cpu"):
            result = result._replace(fault=f"runs at {speedup:.2f} times the XLA form's speed")
    if implementation not in ("xla", "cpu") and "RESOURCE_EXHAUSTED: Out" not in str(result.fault):
        with contextlib.suppress(OSError):  # without a record it is tried again next time
            make_folder((path := _record(operation, implementation, facts)).parent)
            write_atomically(path, json.dumps(result._asdict()))
    return result


def forget() -> None:
    """So that each kernel is tried again."""
    passes.cache_clear()
    for path in (cache_folder() / "kernels").glob("*.json"):
        path.unlink(missing_ok=True)


def _is_rehearsed(implementation: str) -> bool:
    """A TPU admits only one process."""
    return implementation in ("gpu", "graph") and jax.default_backend() == "gpu"


def _require_harmless(measure: Callable[[], object]) -> None:
    harm = rehearsal.harm_of(measure)
    if harm:
        raise RuntimeError(f"it {harm}")


def _tolerance(facts: dict[str, Any]) -> float:
    return 2e-3 if facts.get("dtype", "float32") == "float32" else 3e-2


def _measure(operation: str, implementation: str, facts: dict[str, Any]) -> tuple[float, ...]:
    from calm_jax.kernels.trials import TRIALS  # which imports the operations, and they this

    with jax.default_device(jax.local_devices()[0]), exact_products(facts.get("dtype", "float32")):
        run, arguments = TRIALS[operation](**facts)
        options = graphs.COMPILER_OPTIONS if implementation == "graph" else None
        forms = {
            "xla": jax.jit(functools.partial(run, "xla")),
            implementation: jax.jit(
                functools.partial(run, implementation), compiler_options=options
            ),
        }
        with exact_products("float32"):
            expected = jax.jit(functools.partial(run, "reference"))(*arguments)
        errors = [
            jax.tree.map(_relative_error, found, expected)
            for found in _at_two_addresses(forms[implementation], arguments)
        ]
        rounds = [
            {name: _seconds(f, arguments) for name, f in forms.items()} for _ in range(_ROUNDS)
        ]
    theirs, own = (statistics.median(r[name] for r in rounds) for name in ("xla", implementation))
    return float(np.max(jax.tree.leaves(errors))), theirs / own, own


def _at_two_addresses(function: Any, arguments: Any) -> list[Any]:
    """A CUDA graph is recorded in its first call, and must be updated when its arrays move."""
    copies = jax.tree.map(jnp.copy, arguments)
    first = jax.block_until_ready(function(*copies))
    for array in jax.tree.leaves(copies):
        array.delete()
    return [first, function(*arguments)]


def _relative_error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _seconds(function: Any, arguments: Any) -> float:
    """Calls that follow each other hide the time of launching one."""
    jax.block_until_ready(function(*arguments))
    start, calls = time.perf_counter(), 1 if jax.default_backend() == "cpu" else _CALLS
    jax.block_until_ready([function(*arguments) for _ in range(calls)])
    return (time.perf_counter() - start) / calls


def _outside_any_trace(function: Any, *arguments: Any) -> Any:
    """A kernel is chosen while a program is traced, and JAX keeps traces and meshes by thread."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def _record(operation: str, implementation: str, facts: dict[str, Any]) -> Path:
    device = jax.local_devices()[0]
    versions = device.device_kind, device.client.platform_version, jax.__version__, __version__
    key = repr((operation, implementation, sorted(facts.items()), versions))
    return cache_folder() / "kernels" / f"{digest_of(key, 16)}.json"
