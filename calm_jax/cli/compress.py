from typing import TYPE_CHECKING

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import spelled, with_flags
from calm_jax.cli.output import columns, report
from calm_jax.settings.compression import Compressing

if TYPE_CHECKING:
    from calm_jax.compress.summary import CompressedLayer, Compression


@with_flags
def command(settings: Compressing, as_json: options.Json = False) -> None:
    """Write a smaller model, whose weights stay compressed while it runs."""
    result = calm_jax.compress_model(**settings.keywords())
    report(result, _describe(result), as_json)


def _row(layer: "CompressedLayer") -> list[str]:
    return [
        layer.name,
        f"{layer.original_bytes:>13,}",
        f"{layer.bytes:>13,}",
        f"{layer.bits_per_weight:5.2f}",
        f"{layer.weight_error:12.2%}",
        "" if layer.output_error is None else f"{layer.output_error:12.2%}",
    ]


def _describe(result: "Compression") -> str:
    header = ["Layer", " Bytes before", "  Bytes after", " Bits", "Weight error"]
    header.append("Output error" if result.calibration_tokens else "")
    vectors = result.dense_vectors
    lines = [
        columns([header, *map(_row, result.layers)]),
        "",
        f"Dense: {vectors.count:,} vectors of norms and biases, in {vectors.bytes:,} bytes",
        *(f"Dense: {name}, since {spelled(why)}" for name, why in result.dense.items()),
        f"{result.path}: {result.bytes:,} bytes with all metadata, "
        f"{result.bytes / result.original_bytes:.1%} of {result.original_bytes:,}; "
        f"{result.bits_per_weight:.2f} bits a weight",
    ]
    return "\n".join(lines)
