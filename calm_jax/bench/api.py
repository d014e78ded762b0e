"""`run_benchmark`"""

from collections.abc import Callable
from typing import Any

from calm_jax._util.results import LooseResult
from calm_jax.bench import jobs
from calm_jax.bench.device_report import device_report
from calm_jax.errors import InputError

_BENCHMARKS: dict[str, Callable[..., dict[str, Any]]] = {
    "attention": jobs.attention,
    "energy-loss": jobs.energy_loss,
    "eval": jobs.evaluate,
    "generate": jobs.generate,
    "gpu": device_report,
    "kernels": jobs.kernels,
    "train": jobs.train,
    "weights": jobs.weights,
}


def run_benchmark(name: str, /, **options: Any) -> LooseResult:
    """Times a part of calm-jax on this machine, as `calm bench` does.

    Args:
        name: "train", "generate", "eval", "weights", "attention", "energy-loss", "kernels" or
            "gpu". For "learning", see `compare_learning`.
        **options: Those of that command, by the names that `calm bench NAME` lists in its help.

    Returns:
        The `device`, and `rows` with the times of each rival.

    Example:
        ```python
        timed = calm_jax.run_benchmark("generate", models=["transformer-s", "calm-m"])
        print([row["speedup"] for row in timed.rows])
        ```
    """
    if name not in _BENCHMARKS:
        raise InputError(f"There is no benchmark {name!r}. Choose from {', '.join(_BENCHMARKS)}.")
    return LooseResult(_BENCHMARKS[name](**options))
