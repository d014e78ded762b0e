"""`calm bench`"""

from typing import Annotated

import typer
from typer import Option

from calm_jax.cli import options
from calm_jax.cli.output import report

app = typer.Typer(help="Time a part of calm-jax on this machine.", no_args_is_help=True)


@app.command("energy-loss")
def energy_loss(
    positions: Annotated[int, Option(min=1, metavar="P")] = 2048,
    samples: Annotated[int, Option(min=2, metavar="N")] = 8,
    targets: Annotated[int, Option(min=1, metavar="M")] = 100,
    latent_size: Annotated[int, Option(min=1, metavar="L")] = 128,
    repeats: Annotated[int, Option(min=1, metavar="R")] = 5,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """The energy loss and its gradient, noise included, against the plain form."""
    from calm_jax.bench.energy_loss import bench_energy_loss

    result = bench_energy_loss(
        positions=positions,
        samples=samples,
        targets=targets,
        latent_size=latent_size,
        repeats=repeats,
        seed=seed,
    )
    shape = ", ".join(f"{name} {size}" for name, size in result["shape"].items())
    lines = [
        f"Energy loss and gradient on {result['device']}, float32: {shape}; median of {repeats}",
        f"{'form':<30}{'ms':>10}{'range':>20}{'speed-up':>10}{'temp MB':>9}{'gradient error':>16}",
    ]
    for name, form in result["forms"].items():
        spread = f"{1e3 * form['min_seconds']:.2f} to {1e3 * form['max_seconds']:.2f}"
        lines.append(
            f"{name:<30}{1e3 * form['seconds']:>10.2f}{spread:>20}{form['speedup']:>9.1f}×"
            f"{form.get('temporary_bytes', 0) / 1e6:>9.0f}{form['gradient_error']:>16.1e}"
        )
    lines.append(f"Training uses: {result['used_in_training']}")
    report(result, "\n".join(lines), as_json)
