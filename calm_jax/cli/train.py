"""`calm train`"""

from typing import Annotated, Any

from typer import Option

import calm_jax
from calm_jax._util.allocator import reuse_freed_memory
from calm_jax.cli import options
from calm_jax.cli.output import report
from calm_jax.cli.runtime import join_hosts, prepare_for_several_hosts
from calm_jax.errors import InputError


def _weights(text: str | None) -> list[float] | None:
    try:
        return [float(word) for word in text.split(",")] if text else None
    except ValueError:
        raise InputError(f"Cannot read --mix {text}. Write numbers, such as 3,1.") from None


def _steps(text: str | None) -> range | None:
    if text is None:
        return None
    first, _, last = text.partition(":")
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        raise InputError(f"Cannot read --profile {text}. Write FIRST:LAST, such as 20:25.")
    return range(int(first), int(last) + 1)


def command(
    config: options.Config,
    data: Annotated[
        list[str],
        Option(metavar="DIR", help="A folder from `calm prepare`, or tfds:NAME. Repeat it to mix."),
    ],
    out: Annotated[str, Option(metavar="RUN", help="The run's folder. An existing run resumes.")],
    overrides: options.Overrides = None,
    autoencoder: Annotated[
        str | None, Option(metavar="MODEL", help="The frozen autoencoder of a CALM model.")
    ] = None,
    init: Annotated[
        str | None,
        Option(
            metavar="MODEL",
            help="Fine-tune this model, whatever the preset's sizes. A token model becomes a block "
            "decoder under such a preset, or CALM with --autoencoder.",
        ),
    ] = None,
    mix: Annotated[
        str | None, Option(metavar="W,W", help="A weight for each --data. By default its size.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The step to stop at.")] = None,
    log_every: Annotated[int | None, Option(metavar="N", help="Steps between metrics.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="N", help="Steps between saves.")
    ] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Windows in a step.")] = None,
    seed: options.RunSeed = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    profile: Annotated[
        str | None, Option(metavar="FIRST:LAST", help="Record these steps for TensorBoard.")
    ] = None,
    wandb: Annotated[
        str | None, Option(metavar="PROJECT", help="Also log to Weights & Biases.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the config and the inputs, and train nothing.")
    ] = False,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune an autoencoder or a language model, or resume doing so."""
    given: Any = options.arguments(locals()) | {"mix": _weights(mix), "profile": _steps(profile)}
    reuse_freed_memory(of_any_size=True)
    if (distributed or coordinator) and not init:
        prepare_for_several_hosts()
        from calm_jax.train.api import check_early

        check_early(config, overrides or (), out)
    given = join_hosts(given)
    result = calm_jax.train_model(**given)
    if dry_run:
        summary = (
            "The config and the inputs are sound. {path} would go from step {step:,} to {steps:,}: "
            "{parameters:,} parameters, {tokens:,} tokens, {passes:.3g} passes over the data, "
            "{train_flops:.2e} FLOPs"
        )
        return report(result, summary.format(**result), as_json)
    loss = "not known" if result["loss"] is None else f"{result['loss']:.4f}"
    summary = (
        "{path}: step {step:,}, loss {0}, {tokens:,} tokens at {tokens_per_second:,.0f} "
        "a second, {train_flops:.2e} FLOPs"
    )
    report(result, summary.format(loss, **result), as_json)
