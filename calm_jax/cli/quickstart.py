import os
import shlex
import shutil
import sys
from typing import TYPE_CHECKING

import calm_jax
from calm_jax._util.types import PathLike
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import describe_brier, describe_reconstruction, printable, report
from calm_jax.settings.training import Quickstart

if TYPE_CHECKING:
    from calm_jax.quickstart import QuickstartResult


def _next_commands(result: "QuickstartResult", out: PathLike) -> list[str]:
    # After `make demo` the environment is not active, so `calm` alone would not be found.
    script = sys.argv[0]
    program = [sys.executable, "-m", "calm_jax"] if script.endswith(".py") else [script]
    program = ["calm"] if shutil.which("calm") == script else program
    data = ["--data", result.data]
    longer = os.path.join(out, "calm-longer")
    commands = [
        ["generate", result.calm, "--prompt", "import os", "--temperature", "0.5", "--by-token"],
        ["eval", result.calm, *data],
        ["train", "tiny-calm", *data, "--autoencoder", result.autoencoder, "--out", longer],
        ["prepare", "YOUR_TEXT", "--out", os.path.join(out, "your-data")],
    ]
    return [shlex.join(program + arguments) for arguments in commands]


@with_flags
def command(settings: Quickstart, as_json: options.Json = False) -> None:
    """Train, score and sample a tiny CALM model on Python's own standard library."""
    result = calm_jax.run_quickstart(**settings.keywords())
    from calm_jax.quickstart import TEMPERATURE

    sections = [
        describe_reconstruction(result),
        describe_brier(result),
        f"Three samples at T = {TEMPERATURE}:",
        printable("\n---\n".join(result.continuations)),
        f"Validation scores: {result.plot}",
        "\n  ".join(["Next:", *_next_commands(result, settings.out)]),
    ]
    report(result, "\n" + "\n\n".join(sections), as_json)
