"""What commands print on stdout."""

import json
import re
from typing import Any

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would take for commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def report(result: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps(result) if as_json else printable(text))


def describe_brier(result: dict[str, Any]) -> str:
    lines = [
        f"Brier-{n}   {score:7.3f}%" + ("" if error is None else f" ± {error:.3f}")
        for n, (score, error) in enumerate(
            zip(result["brier"], result["brier_stderr"], strict=True), 1
        )
    ]
    protocol = (
        "Protocol: {positions:,} block starts (K = {block_size}) in {windows:,} windows of "
        "{window} tokens, {samples} samples each, temperature 1; ± is a standard error."
    )
    return "\n".join([*lines, f"BrierLM   {result['brier_lm']:7.3f}", protocol.format(**result)])


def describe_reconstruction(result: dict[str, Any]) -> str:
    return (
        "Reconstruction accuracy {reconstruction_accuracy:.2%} on {tokens:,} tokens "
        "({sampled_reconstruction_accuracy:.2%} from a draw of the posterior)"
    ).format(**result)
