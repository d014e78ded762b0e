"""`calm allocate`"""

import enum
from typing import Annotated, Any

from typer import Option

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.output import columns, report


class AllocationMethod(enum.StrEnum):
    sensitivity = "sensitivity"
    fixed = "fixed"
    swapped = "swapped"
    norm = "norm"


class CacheLayout(enum.StrEnum):
    kivi = "kivi"
    tokenwise = "tokenwise"


def command(
    model: options.Model,
    budget: Annotated[
        str,
        Option(
            metavar="BUDGET",
            help="Mean bits (3.5), a format to equal (k4v2), or a size for --length (64MiB).",
        ),
    ],
    out: Annotated[
        str, Option(metavar="FILE", help="For --kv. The plot goes beside it, as a PNG.")
    ] = "kv.json",
    method: Annotated[
        AllocationMethod, Option(case_sensitive=False)
    ] = AllocationMethod.sensitivity,
    by_head: Annotated[bool, Option("--by-head", help="Give each KV head its own bits.")] = False,
    calibration: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Text on which the attention error is measured."),
    ] = None,
    windows: Annotated[int, Option(min=1, metavar="N", help="Of calibration text.")] = 8,
    window: Annotated[
        int | None,
        Option(min=1, metavar="TOKENS", help="The most in each. By default 512 blocks."),
    ] = None,
    length: Annotated[
        int | None,
        Option(min=1, metavar="TOKENS", help="Of the sequence to size. By default the context."),
    ] = None,
    layout: Annotated[CacheLayout, Option(case_sensitive=False)] = CacheLayout.kivi,
    exact_window: Annotated[
        int, Option(metavar="R", help="The newest positions, which KIVI keeps exact.")
    ] = 32,
    text_field: options.TextField = None,
    encoding: options.Encoding = "utf-8",
    skip_broken: options.SkipBroken = False,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    weight_dtype: options.WeightDtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Choose the bits of each layer's keys and values within a budget."""
    result = calm_jax.allocate_bits(**options.arguments(locals()))
    report(result, _describe(result), as_json)


def _keys_and_values(bits: Any) -> list[str]:
    heads = [bits] if isinstance(bits[0], int) else bits
    return [" ".join(map(str, side)) for side in zip(*heads, strict=True)]


def _describe(result: dict[str, Any]) -> str:
    from calm_jax.cache.size import show_bytes

    errors = result["errors"]
    header = ["Layer", "Keys", "Values", *(name.replace("_", " ").capitalize() for name in errors)]
    rows = [
        [
            str(layer),
            *_keys_and_values(bits),
            *(f"{column[layer]:.2e}" for column in errors.values()),
        ]
        for layer, bits in enumerate(result["bits"])
    ]
    summary = (
        "{mean_bits:.2f} bits a number: {0} for {length:,} tokens. "
        + ("The plot is {plot}. " if result["plot"] else "")
        + "Use --kv {path}"
    )
    return f"{columns([header, *rows])}\n" + summary.format(
        show_bytes(result["cache_bytes"]), **result
    )
