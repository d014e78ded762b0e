"""`calm bench weights`"""

from typing import Annotated, Any

from typer import Argument, Option

from calm_jax.cli import options
from calm_jax.cli.output import columns, report


def command(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="A model, and then its compressed forms.")
    ],
    offload: Annotated[
        bool, Option("--offload", help="Also time the first with its layers in host memory.")
    ] = False,
    bfloat16: Annotated[
        bool, Option("--bfloat16", help="Also time the first with its weights in bfloat16.")
    ] = False,
    batch_size: Annotated[
        list[str] | None, Option(metavar="N,N", help="By default 1 and 16.")
    ] = None,
    steps: Annotated[int, Option(metavar="N", help="Blocks that each sequence draws.")] = 8,
    repeats: Annotated[int, Option(min=1, metavar="R")] = 5,
    dtype: options.Dtype = None,
    weight_dtype: options.WeightDtype = None,
    as_json: options.Json = False,
) -> None:
    """Generation's speed and memory with each model's weights, against the first."""
    given = locals() | {"batch_size": options.whole_numbers(batch_size, "--batch-size")}
    result = options.benchmark("weights", given)
    report(result, describe(result), as_json)


def describe(result: dict[str, Any]) -> str:
    header = ["Batch", "Model", "Resident MB", "Temporary MB", "Tokens/s", "Range", "Speed-up"]
    title = "Decoding on {device}, {dtype}: {steps} steps; median of {repeats}".format(**result)
    return f"{title}\n{columns([header, *map(_describe, result['rows'])])}"


def _describe(row: dict[str, Any]) -> list[str]:
    tokens = row["tokens_per_second"] * row["seconds"]
    return [
        str(row["batch_size"]),
        row["model"],
        *(f"{row.get(key, 0) / 1e6:.1f}" for key in ("resident_bytes", "temporary_bytes")),
        f"{row['tokens_per_second']:,.1f}",
        f"{tokens / row['max_seconds']:,.1f} to {tokens / row['min_seconds']:,.1f}",
        f"{row['speedup']:.2f}×",
    ]
