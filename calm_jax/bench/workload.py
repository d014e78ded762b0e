"""A whole job, ready to be timed beside others, and the table of such timings."""

import abc
from collections.abc import Sequence
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from calm_jax._util.results import Result, result
from calm_jax.bench.roofline import Roofline, Work
from calm_jax.kernels.timing import CompiledTimes, interleave


@result
class Rival(CompiledTimes):
    speedup: float  # over the first of its kind
    roofline_share: float


@result
class Speed(Rival):
    tokens_per_second: float


Row = TypeVar("Row", bound=Rival, covariant=True)


@result
class Timings(Result, Generic[Row]):
    """A benchmark's rows, and the conditions under which they were timed."""

    device: str
    jax: str
    dtype: str
    repeats: int
    roofline: dict[str, float]
    rows: Sequence[Row]


def timings(rows: Sequence[Row], dtype: DTypeLike, repeats: int) -> Timings[Row]:
    return Timings(
        device=jax.devices()[0].device_kind,
        jax=jax.__version__,
        dtype=jnp.dtype(dtype).name,
        repeats=repeats,
        roofline=Roofline.measure(dtype)._asdict(),
        rows=rows,
    )


class Workload(abc.ABC, Generic[Row]):
    tokens: int
    costs: Sequence[Work]  # the least that it needs
    compile_seconds: float

    @abc.abstractmethod
    def run(self) -> float:
        """Does the job once, and returns the seconds that it took."""

    @abc.abstractmethod
    def row(self, speed: Speed) -> Row:
        """`speed`, with what this job was and what its runs found."""


def measure(workloads: Sequence[Workload[Row]], dtype: DTypeLike, repeats: int) -> list[Row]:
    """A row for each. A speed-up is over the first, token for token."""
    roofline = Roofline.measure(dtype)
    timed = interleave({str(n): one.run for n, one in enumerate(workloads)}, repeats)
    first = workloads[0].tokens / timed["0"].seconds
    rows = []
    for one, times in zip(workloads, timed.values(), strict=True):
        speed = Speed(
            **times,
            compile_seconds=one.compile_seconds,
            tokens_per_second=one.tokens / times.seconds,
            speedup=one.tokens / times.seconds / first,
            roofline_share=roofline.least_seconds(one.costs) / times.seconds,
        )
        rows.append(one.row(speed))
    return rows
