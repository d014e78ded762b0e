"""What commands print on stdout."""

import json
from typing import Any

from calm_jax._util.progress import printable


def report(result: dict[str, Any], text: str, as_json: bool) -> None:
    shown = printable(text).encode(errors="backslashreplace").decode()
    print(json.dumps(result) if as_json else shown)


def columns(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _score(score: float | None, unit: str = "") -> str:
    return "   none" if score is None else f"{score:7.3f}{unit}"


def _with_errors(result: dict[str, Any]) -> list[str]:
    return [
        _score(score, "%") + ("" if error is None else f" ± {error:.3f}")
        for score, error in zip(result["brier"], result["brier_stderr"], strict=True)
    ]


def describe_brier(result: dict[str, Any]) -> str:
    names = ["Brier-1", "Brier-2", "Brier-3", "Brier-4"]
    lines = [f"{name}   {score}" for name, score in zip(names, _with_errors(result), strict=True)]
    lines.append(f"BrierLM   {_score(result['brier_lm'])}")
    where = "positions at every offset" if "offsets" in result else "block starts"
    protocol = (
        "Protocol: {positions:,} {0} (K = {block_size}) in {windows:,} windows of {window} tokens, "
        "{samples} samples each, temperature {temperature:.3g}; ± is a standard error."
    )
    lines.append(protocol.format(where, **result))
    if result["fallback_rate"]:
        lines.append(f"The sampler fell back for {result['fallback_rate']:.1%} of the blocks.")
    if len(result["brier_by_start"]) > 1:
        rows = [
            [str(run["start"]), *_with_errors(run), _score(run["brier_lm"])]
            for run in result["brier_by_start"]
        ]
        lines += ["", columns([["Start", *(f"  {name}" for name in names), "BrierLM"], *rows])]
    if "offsets" in result:
        rows = [[str(n), *_with_errors(part)] for n, part in enumerate(result["offsets"])]
        lines += ["", columns([["Offset", *(f"  {name}" for name in names)], *rows])]
    if "curve" in result:
        header = ["T", "Candidates", "Accuracy", "Collisions", "Fallbacks", "BrierLM"]
        lines += ["", columns([header, *map(_describe_point, result["curve"])])]
    return "\n".join(lines)


def _describe_point(point: dict[str, Any]) -> list[str]:
    rates = [f"{point[name]:.3%}" for name in ("mean_accuracy", "mean_collision", "fallback_rate")]
    settings = f"{point['temperature']:.3g}", str(point["candidates"] or "")
    return [*settings, *rates, _score(point["brier_lm"])]


def describe_reconstruction(result: dict[str, Any]) -> str:
    return (
        "Reconstruction accuracy {reconstruction_accuracy:.2%} on {tokens:,} tokens "
        "({sampled_reconstruction_accuracy:.2%} from a draw of the posterior)"
    ).format(**result)
