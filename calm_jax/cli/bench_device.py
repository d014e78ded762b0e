"""`calm bench gpu`"""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

import calm_jax
from calm_jax.cli import bench_models, doctor, options
from calm_jax.cli.output import columns, report

_PARTS = "kernels, decoding, wide, attention, training, generation or formats"


def command(
    out: Annotated[str, Option(metavar="FILE.json", help="The report.")] = "gpu-report.json",
    part: Annotated[
        list[str] | None, Option(metavar="NAME,NAME", help=f"Only these: {_PARTS}.")
    ] = None,
    small: Annotated[
        bool | None, Option("--small/--full", help="The sizes. By default small on a CPU.")
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Test and time everything on this accelerator, and write one report."""
    parts = options.words(part)
    result = calm_jax.run_benchmark("gpu", out=out, part=parts, small=small, overwrite=overwrite)
    describe: dict[str, Callable[[Any], str]] = {
        "kernels": doctor.describe_checks,
        "decoding": _describe_decoding,
        "wide": _describe_decoding,
        "training": bench_models.describe_training,
        "generation": bench_models.describe_generation,
        "formats": _describe_decoding,
    }
    sections = [show(result[name]) for name, show in describe.items() if name in result]
    sections += [_describe_summary(result)]
    sections += [f"{name} FAILED: {why}" for name, why in result.failed.items()]
    report(result, "\n\n".join([*sections, f"Report: {out}"]), as_json)
    raise typer.Exit(1 if result.failed else 0)


def _describe_decoding(result: dict[str, Any]) -> str:
    header = ["Weights", "Cache", "Attempts", "MB", "ms/step", "Tokens/s", "Speed-up", "Bandwidth"]
    rows = [
        [
            row["weights"],
            row["kv"],
            str(row["batch_size"]),
            f"{row['resident_bytes'] / 1e6:,.1f}",
            f"{1e3 * row['seconds_per_token']:.2f}",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['speedup']:.2f}×",
            f"{row['bandwidth_share']:.0%}",
        ]
        for row in result["rows"]
    ]
    title = "Decoding {layers} layers of width {width}".format(**result["config"]["backbone"])
    return f"{title}, in {result['dtype']}\n{columns([header, *rows])}"


def _describe_summary(result: dict[str, Any]) -> str:
    source = "as measured" if result["bandwidth_is_measured"] else "by its maker"
    sizes = ", at small sizes" if result["small"] else ""
    title = f"{result['device']}{sizes}: {result['bandwidth'] / 1e9:,.0f} GB/s {source}"
    rows = [
        f"{value:7.2f}×  {name}" if "speed-up" in name else f"{value:8.0%}  {name}"
        for name, value in result["summary"].items()
    ]
    return "\n".join([title, *rows])
