"""The most that one device computes and reads in a second, as measured through XLA."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from calm_jax.core.types import compute_dtype
from calm_jax.kernels.timing import compare
from calm_jax.plan.chips import peak_bandwidth

# The side of a square product, and the bytes to read, which must be far more than any cache holds.
_ON_CPU, _ELSEWHERE = (2048, 2**29), (8192, 2**32)
_COLUMNS, _REPEATS = 1024, 5


class Work(NamedTuple):
    """Work that cannot start before the work before it ends."""

    flops: float
    bytes: float  # that must come from memory
    times: int = 1


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    @classmethod
    def measure(cls, dtype: DTypeLike) -> "Roofline":
        return cls._measure(jnp.dtype(dtype).name)

    @classmethod
    @functools.cache
    def _measure(cls, dtype: str) -> "Roofline":
        """The best times of a large product, and of three ways to read a large matrix once."""
        side, size = _ON_CPU if jax.default_backend() == "cpu" else _ELSEWHERE
        square = jax.random.normal(jax.random.key(0), (side, side), dtype)
        tall = jnp.ones((size // (4 * _COLUMNS), _COLUMNS), jnp.float32)
        readers = {
            "sum": lambda _, tall: tall.sum(),
            "rows": lambda _, tall: tall @ tall[0],
            "columns": lambda _, tall: tall.ravel()[: len(tall)] @ tall,
        }
        programs = {"product": lambda square, _: square @ square, **readers}
        best = {n: t.min_seconds for n, t in compare(programs, (square, tall), _REPEATS).items()}
        return cls(2 * side**3 / best.pop("product"), size / min(best.values()))

    def least_seconds(self, costs: Iterable[Work]) -> float:
        return sum(
            times * max(flops / self.flops_per_second, size / self.bytes_per_second)
            for flops, size, times in costs
        )


def bandwidth() -> float:
    """Bytes a second: the maker's figure for a known GPU, as published shares use, or else ours."""
    known = peak_bandwidth(jax.devices()[0].device_kind)
    return known or Roofline.measure(compute_dtype()).bytes_per_second
