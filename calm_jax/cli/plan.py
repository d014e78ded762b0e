"""`calm plan`"""

from typing import Annotated, Any

from typer import Argument, Option

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.output import report
from calm_jax.cli.runtime import compile_without_a_tpu

_REPORT = """\
Parameters  {parameters:,} trainable
FLOPs       {flops_per_token:.2e} a token in inference, {train_flops_per_token:.2e} in training
Run         {tokens:.3g} tokens, {train_flops:.2e} FLOPs{passes}
Time        {hours:,.1f} hours, or {chip_hours:,.1f} chip-hours, if MFU is {mfu:.0%}
Layout      --mesh {mesh} accumulate={accumulate} remat={remat}
Batch       {windows_per_chip} × {window} tokens on a chip at a time
Memory      {used:.1f} of {limit:.0f} GiB on a chip ({source})
"""


def _describe(result: dict[str, Any], topology: str) -> str:
    used, limit = result["bytes_per_chip"] / 2**30, result["chip_bytes"] / 2**30
    source = "by the compiler" if result["compiled"] and result["fits"] else "estimated"
    verdict = f"It {'fits' if result['fits'] else 'does NOT fit'} on {topology}."
    passes = f", {result['passes']:.3g} passes over the data" if "passes" in result else ""
    words = {"passes": passes, "remat": str(result["remat"]).lower()}
    report = _REPORT.format(**result | words, used=used, limit=limit, source=source)
    return f"{report}{verdict} {result.get('compiler_message', '')}".rstrip()


def _describe_cache(result: dict[str, Any]) -> str:
    from calm_jax.cache.size import show_bytes

    size, exact = result["cache_bytes"], result["exact_cache_bytes"]
    text = "Cache       {0} for {batch_size:,} × {length:,} tokens in {dtype}, --kv {kv}"
    text = text.format(show_bytes(size), **result)
    text += f": {size / exact:.1%} of exact" if size != exact else ""
    text += f"\nAttempts    {show_bytes(result['bytes_per_attempt'])} for each further one"
    if "kv_budget" in result:
        text += f"; {result['attempts_that_fit']:,} fit in {show_bytes(result['kv_budget'])}"
    return text


def command(
    config: Annotated[
        str, Argument(help="A YAML file or a preset, or a model if only its cache is to be sized.")
    ],
    overrides: options.Overrides = None,
    topology: Annotated[
        str, Option(help="Such as v5e-256, v5p-128, 2xv6e-64 (two slices) or h100-8.")
    ] = "v5e-256",
    chip: Annotated[
        str | None, Option(metavar="TFLOPS,GIB", help="For the topology chip-N, such as 362,48.")
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="DIR", help="Prepared data, to count the passes over it.")
    ] = None,
    mesh: Annotated[str | None, Option(help="Judge this mesh instead of suggesting one.")] = None,
    autoencoder: Annotated[
        str | None,
        Option(metavar="CONFIG", help="The frozen autoencoder's. By default the matching preset."),
    ] = None,
    mfu: Annotated[
        float, Option(min=0.001, max=1, help="The share of peak FLOPs to assume.")
    ] = 0.4,
    compile: Annotated[
        bool, Option("--compile", help="Ask the TPU compiler, which needs libtpu but no TPU.")
    ] = False,
    kv: options.Kv = "exact",
    batch_size: Annotated[
        int, Option(min=1, metavar="N", help="The sequences in the cache at a time.")
    ] = 1,
    length: Annotated[
        int | None,
        Option(min=1, metavar="TOKENS", help="Of each, with its prompt. By default the context."),
    ] = None,
    prompt_length: Annotated[
        int, Option(min=0, metavar="TOKENS", help="Of a prompt that they all share.")
    ] = 0,
    kv_budget: Annotated[
        str | None, Option(metavar="SIZE", help="Count the attempts that fit in, say, 2GiB.")
    ] = None,
    dtype: Annotated[options.Precision, Option(help="Of the cache.")] = options.Precision.bfloat16,
    as_json: options.Json = False,
) -> None:
    """Estimate a run's parameters, FLOPs, memory and length, suggest a mesh, and size the cache."""
    compile_without_a_tpu()
    result = calm_jax.plan_run(**options.arguments(locals()))
    lines = [_describe(result, topology)] if "parameters" in result else []
    lines += [_describe_cache(result)] if "cache_bytes" in result else []
    report(result, "\n\n".join(lines), as_json)
