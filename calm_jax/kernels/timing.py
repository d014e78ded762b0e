"""Fair timing of rival programs, for the kernels' trials and for the benchmarks."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping

import jax

from calm_jax._util.results import Result, result

Timer = Callable[[], float]  # does its work once, and returns the seconds that it took


@result
class Times(Result):
    seconds: float  # the median
    min_seconds: float
    max_seconds: float


@result
class CompiledTimes(Times):
    compile_seconds: float
    temporary_bytes: int | None = None


def seconds_of(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call(*arguments))
    return time.perf_counter() - start


def interleave(timers: Mapping[str, Timer], repeats: int) -> dict[str, Times]:
    """Takes them in turn for a round that only warms them, and then for `repeats` more."""
    _, *rounds = ([timer() for timer in timers.values()] for _ in range(1 + repeats))
    return {
        name: Times(seconds=statistics.median(own), min_seconds=min(own), max_seconds=max(own))
        for name, own in zip(timers, zip(*rounds, strict=True), strict=True)
    }


def compare(
    programs: Mapping[str, Callable[..., object]],
    arguments: tuple[object, ...],
    repeats: int,
    options: jax.stages.CompilerOptions | None = None,
) -> dict[str, CompiledTimes]:
    """Compiles each program with these `options`, and interleaves them on the same arguments."""
    timers, compiling, temporary = {}, {}, {}
    for name, program in programs.items():
        start = time.perf_counter()
        compiled = jax.jit(program).lower(*arguments).compile(options)
        compiling[name] = time.perf_counter() - start
        memory = compiled.memory_analysis()
        temporary[name] = memory.temp_size_in_bytes if memory else None
        timers[name] = functools.partial(seconds_of, compiled, *arguments)
    return {
        name: CompiledTimes(
            **times, compile_seconds=compiling[name], temporary_bytes=temporary[name]
        )
        for name, times in interleave(timers, repeats).items()
    }
