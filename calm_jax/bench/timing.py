"""Fair timing of rival programs."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Timer = Callable[[], float]  # does its work once, and returns the seconds that it took


def seconds_of(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call(*arguments))
    return time.perf_counter() - start


def interleave(timers: Mapping[str, Timer], repeats: int) -> dict[str, dict[str, float]]:
    """Takes them in turn for a round that only warms them, and then for `repeats` more."""
    _, *rounds = ([timer() for timer in timers.values()] for _ in range(1 + repeats))
    return {
        name: {"seconds": statistics.median(own), "min_seconds": min(own), "max_seconds": max(own)}
        for name, own in zip(timers, zip(*rounds, strict=True), strict=True)
    }


def compare(
    programs: Mapping[str, Callable[..., Any]],
    arguments: tuple[Any, ...],
    repeats: int,
    options: dict[str, Any] | None = None,
) -> dict[str, dict[str, float]]:
    """Compiles each program with these `options`, and interleaves them on the same arguments."""
    timers, results = {}, {}
    for name, program in programs.items():
        start = time.perf_counter()
        compiled = jax.jit(program).lower(*arguments).compile(options)
        results[name] = {"compile_seconds": time.perf_counter() - start}
        if memory := compiled.memory_analysis():
            results[name]["temporary_bytes"] = memory.temp_size_in_bytes
        timers[name] = functools.partial(seconds_of, compiled, *arguments)
    return {name: results[name] | times for name, times in interleave(timers, repeats).items()}
