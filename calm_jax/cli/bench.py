import json
import subprocess
import sys
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Option

import calm_jax
from calm_jax._util.allocator import reuse_freed_memory
from calm_jax.cli import bench_learning, options
from calm_jax.cli import bench_tables as tables
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import report
from calm_jax.settings import bench
from calm_jax.settings.base import Settings

_EVERY = [
    "energy-loss",
    "attention",
    "kernels",
    "train autoencoder",
    "train calm-m",
    "generate transformer-s calm-m --batch-size 1,16 --temperature 1,0.5",
    "eval calm-m",
]

app = typer.Typer(help="Time a part of calm-jax on this machine.", no_args_is_help=True)


def _add(name: str, group: type[Settings], describe: Callable[..., str]) -> None:
    """The command for `run_benchmark(name)`. Its help is the docstring of its settings."""

    def command(settings: Settings, as_json: options.Json = False) -> None:
        timed = calm_jax.run_benchmark(name, **settings.keywords())
        report(timed, describe(timed), as_json)

    command.__annotations__["settings"] = group  # from which the flags come
    app.command(name, help=group.__doc__)(with_flags(command))


@app.command("train")
@with_flags
def train(settings: bench.TrainingBench, as_json: options.Json = False) -> None:
    """A whole training step, optimiser included, on random tokens."""
    reuse_freed_memory(of_any_size=True)
    from calm_jax.bench.training import bench_training

    timed = bench_training(**settings.keywords())
    report(timed, tables.training(timed), as_json)


_add("generate", bench.GenerationBench, tables.generation)
_add("eval", bench.EvaluationBench, tables.evaluation)
app.command("learning")(bench_learning.command)


@app.command("gpu")
@with_flags
def device(
    settings: bench.DeviceBench,
    small: Annotated[
        bool | None, Option("--small/--full", help="The sizes. By default small on a CPU.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Test and time everything on this accelerator, and write one report."""
    from calm_jax.bench.device_report import device_report

    found = device_report(**settings.keywords(), small=small)
    report(found, f"{tables.device(found)}\n\nReport: {settings.out}", as_json)
    raise typer.Exit(1 if found.failed else 0)


_add("weights", bench.WeightsBench, tables.weights)
_add("energy-loss", bench.EnergyLossBench, tables.energy_loss)
_add("attention", bench.AttentionBench, tables.attention)
_add("kernels", bench.KernelsBench, tables.kernels)


@app.command("all")
def every(
    repeats: Annotated[int, Option(min=1, metavar="R", help="Timed rounds, after a warm one.")] = 3,
    as_json: options.Json = False,
) -> None:
    """The kernels and the paper's models, each in a process of its own. It needs no files."""
    results = {}
    for words in _EVERY:
        print(f"calm bench {words}", file=sys.stderr)
        command = [
            sys.executable,
            "-m",
            "calm_jax",
            "bench",
            *words.split(),
            f"--repeats={repeats}",
        ]
        if as_json:
            command.append("--json")
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode == 0:
            results[words] = json.loads(done.stdout) if as_json else done.stdout
        if not as_json:
            print(done.stdout)
    failed = [words for words in _EVERY if words not in results]
    summary = f"Failed: {'; '.join(failed)}" if failed else "All ran."
    report({"results": results, "failed": failed}, summary, as_json)
    raise typer.Exit(bool(failed))
