import importlib
import importlib.util
import runpy
import sys

import typer

from calm_jax.errors import InputError


def command(context: typer.Context) -> None:
    """Run lm-evaluation-harness with its own arguments, and with --model calm among its models."""
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("This needs lm-evaluation-harness. Install calm-jax[harness].")
    importlib.import_module("lm_eval.models")  # first, or it would not list its own
    importlib.import_module("calm_jax.harness")
    sys.argv[:] = ["calm harness", *context.args]
    runpy.run_module("lm_eval", run_name="__main__")
