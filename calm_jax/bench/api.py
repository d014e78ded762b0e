from collections.abc import Callable

from calm_jax._util.results import Result
from calm_jax.bench.attention import bench_attention
from calm_jax.bench.device_report import device_report
from calm_jax.bench.energy_loss import bench_energy_loss
from calm_jax.bench.inference import bench_evaluation, bench_generation
from calm_jax.bench.kernels import bench_kernels
from calm_jax.bench.training import bench_training
from calm_jax.bench.weights import bench_weights
from calm_jax.errors import InputError

_BENCHMARKS: dict[str, Callable[..., Result]] = {
    "attention": bench_attention,
    "energy-loss": bench_energy_loss,
    "eval": bench_evaluation,
    "generate": bench_generation,
    "gpu": device_report,
    "kernels": bench_kernels,
    "train": bench_training,
    "weights": bench_weights,
}


def run_benchmark(name: str, /, **options: object) -> Result:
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
        print([row.speedup for row in timed["rows"]])
        ```
    """
    if name not in _BENCHMARKS:
        raise InputError(f"There is no benchmark {name!r}. Choose from {', '.join(_BENCHMARKS)}.")
    return _BENCHMARKS[name](**options)
