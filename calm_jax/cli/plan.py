"""`calm plan`"""

import dataclasses
import importlib.util
from typing import Annotated, Any

from typer import Option

from calm_jax.cli import options
from calm_jax.cli.output import report
from calm_jax.cli.runtime import compile_without_a_tpu
from calm_jax.errors import InputError

_REPORT = """\
Parameters  {parameters:,} trainable
FLOPs       {flops_per_token:.2e} a token in inference, {train_flops_per_token:.2e} in training
Run         {tokens:.3g} tokens, {train_flops:.2e} FLOPs: {hours:,.1f} hours if MFU is {mfu:.0%}
Layout      --mesh {mesh} accumulate={accumulate}
Batch       {windows_per_chip} × {window} tokens on a chip at a time
Memory      {used:.1f} of {limit:.0f} GiB on a chip ({source})
"""


def _describe(result: dict[str, Any], topology: str) -> str:
    used, limit = result["bytes_per_chip"] / 2**30, result["chip_bytes"] / 2**30
    source = "by the compiler" if result["compiled"] and result["fits"] else "estimated"
    verdict = f"It {'fits' if result['fits'] else 'does NOT fit'} on {topology}."
    report = _REPORT.format(**result, used=used, limit=limit, source=source)
    return f"{report}{verdict} {result.get('compiler_message', '')}".rstrip()


def command(
    config: options.Config,
    overrides: options.Overrides = None,
    topology: Annotated[
        str, Option(help="Such as v5e-256, v5p-128, 2xv6e-64 (two slices) or h100-8.")
    ] = "v5e-256",
    mesh: Annotated[str | None, Option(help="Judge this mesh instead of suggesting one.")] = None,
    autoencoder: Annotated[
        str | None,
        Option(metavar="CONFIG", help="The frozen autoencoder's. By default the matching preset."),
    ] = None,
    mfu: Annotated[
        float, Option(min=0.001, max=1, help="The share of peak FLOPs to assume.")
    ] = 0.4,
    compile_step: Annotated[
        bool, Option("--compile", help="Ask the TPU compiler, which needs libtpu but no TPU.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Estimate a run's parameters, FLOPs, memory and length, and suggest a mesh."""
    if compile_step and not importlib.util.find_spec("libtpu"):
        raise InputError("--compile needs libtpu. Install calm-jax with its `tpu` extra.")
    compile_without_a_tpu()
    from calm_jax.core.chips import Topology
    from calm_jax.train.config import load_config
    from calm_jax.train.plan import Planner
    from calm_jax.train.tasks import TASKS

    resolved, frozen = load_config(config, overrides or ()), None
    if TASKS[resolved.model.kind].needs_autoencoder:
        preset = "tiny-autoencoder" if config.startswith("tiny-") else "autoencoder"
        frozen = load_config(autoencoder or preset).model
        if frozen.kind != "autoencoder":
            raise InputError(f"--autoencoder {autoencoder} is the config of a {frozen.kind} model.")
        shared = ("vocab_size",) if autoencoder else ("vocab_size", "block_size", "latent_size")
        frozen = dataclasses.replace(frozen, **{k: getattr(resolved.model, k) for k in shared})
    result = Planner(resolved, frozen, Topology.parse(topology)).report(mesh, mfu, compile_step)
    report(result, _describe(result, topology), as_json)
