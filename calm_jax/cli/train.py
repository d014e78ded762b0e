"""`calm train`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calm_jax.cli import options
from calm_jax.cli.output import report


def command(
    config: Annotated[
        str, Argument(help="A YAML file, or a preset such as tiny-autoencoder or tiny-calm.")
    ],
    data: Annotated[Path, Option(metavar="DIR", help="A folder from `calm prepare`.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. An existing run resumes.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config.")
    ] = None,
    autoencoder: Annotated[
        Path | None, Option(metavar="MODEL", help="The frozen autoencoder of a CALM model.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The step to stop at.")] = None,
    log_every: Annotated[int | None, Option(metavar="N", help="Steps between metrics.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="N", help="Steps between saves.")
    ] = None,
    batch_size: Annotated[int | None, Option(metavar="N", help="Windows in a step.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="By default the config's, or 0.")] = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Train an autoencoder or a CALM model, or resume training it."""
    from calm_jax.core.mesh import make_mesh
    from calm_jax.data.shards import Corpus
    from calm_jax.train.config import load_config
    from calm_jax.train.trainer import train

    flags = {
        "steps": steps,
        "log_every": log_every,
        "checkpoint_every": checkpoint_every,
        "data.batch_size": batch_size,
        "seed": seed,
        "dtype": dtype,
    }
    changes = [*(overrides or ()), *(f"{k}={v}" for k, v in flags.items() if v is not None)]
    corpus = Corpus.open(data)
    resolved = load_config(config, changes, vocab_size=corpus.tokenizer.vocab_size)
    result = train(resolved, corpus, out, make_mesh(mesh), autoencoder)
    summary = (
        "{path}: step {step:,}, loss {loss:.4f}, {tokens:,} tokens at {tokens_per_second:,.0f} "
        "a second, {train_flops:.2e} FLOPs"
    )
    report(result, summary.format(**result), as_json)
