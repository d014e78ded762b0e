"""Fair timing of rival programs."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax


def compare(
    programs: Mapping[str, Callable[..., Any]], arguments: tuple[Any, ...], repeats: int
) -> dict[str, dict[str, float]]:
    """Compiles and warms each program, then times them in turn, `repeats` rounds."""
    compiled, results = {}, {}
    for name, program in programs.items():
        start = time.perf_counter()
        compiled[name] = jax.jit(program).lower(*arguments).compile()
        results[name] = {"compile_seconds": time.perf_counter() - start}
        if memory := compiled[name].memory_analysis():
            results[name]["temporary_bytes"] = memory.temp_size_in_bytes
        jax.block_until_ready(compiled[name](*arguments))
    times: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(repeats):
        for name, executable in compiled.items():
            start = time.perf_counter()
            jax.block_until_ready(executable(*arguments))
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        spread = {"min_seconds": min(seconds), "max_seconds": max(seconds)}
        results[name] |= {"seconds": statistics.median(seconds), **spread}
    return results
