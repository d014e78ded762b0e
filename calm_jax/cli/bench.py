"""`calm bench`"""

import json
import subprocess
import sys
from typing import Annotated

import typer
from typer import Option

from calm_jax._util.allocator import reuse_freed_memory
from calm_jax.cli import bench_learning, options
from calm_jax.cli import bench_tables as tables
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import report
from calm_jax.settings import bench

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


@app.command("train")
@with_flags
def train(settings: bench.TrainingBench, as_json: options.Json = False) -> None:
    """A whole training step, optimiser included, on random tokens."""
    reuse_freed_memory(of_any_size=True)
    from calm_jax.bench.training import bench_training

    timed = bench_training(**settings.keywords())
    report(timed, tables.training(timed), as_json)


@app.command("generate")
@with_flags
def generate(settings: bench.GenerationBench, as_json: options.Json = False) -> None:
    """Generation with each model against the first. The first of each list stays as others vary."""
    from calm_jax.bench.inference import bench_generation

    timed = bench_generation(**settings.keywords())
    report(timed, tables.generation(timed), as_json)


@app.command("eval")
@with_flags
def evaluate(settings: bench.EvaluationBench, as_json: options.Json = False) -> None:
    """BrierLM on one batch of windows, with each model against the first."""
    from calm_jax.bench.inference import bench_evaluation

    timed = bench_evaluation(**settings.keywords())
    report(timed, tables.evaluation(timed), as_json)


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


@app.command("weights")
@with_flags
def weights(settings: bench.WeightsBench, as_json: options.Json = False) -> None:
    """Generation's speed and memory with each model's weights, against the first."""
    from calm_jax.bench.weights import bench_weights

    timed = bench_weights(**settings.keywords())
    report(timed, tables.weights(timed), as_json)


@app.command("energy-loss")
@with_flags
def energy_loss(settings: bench.EnergyLossBench, as_json: options.Json = False) -> None:
    """The energy loss and its gradient, noise included, against the plain form."""
    from calm_jax.bench.energy_loss import bench_energy_loss

    timed = bench_energy_loss(**settings.keywords())
    report(timed, tables.energy_loss(timed), as_json)


@app.command("attention")
@with_flags
def attention(settings: bench.AttentionBench, as_json: options.Json = False) -> None:
    """One layer's attention for one new token, in each format, against dense attention."""
    from calm_jax.bench.attention import bench_attention

    timed = bench_attention(**settings.keywords())
    report(timed, tables.attention(timed), as_json)


@app.command("kernels")
@with_flags
def kernels(settings: bench.KernelsBench, as_json: options.Json = False) -> None:
    """The vocabulary's reductions, packed products and causal attention, against plain forms."""
    from calm_jax.bench.kernels import bench_kernels

    timed = bench_kernels(**settings.keywords())
    report(timed, tables.kernels(timed), as_json)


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
