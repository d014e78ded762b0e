"""`calm eval`"""

from typing import Annotated

from typer import Option

from calm_jax.cli import options
from calm_jax.cli.output import describe_brier, describe_reconstruction, report

_DEFAULT_WINDOW = 256


def command(
    model: options.Model,
    data: Annotated[
        list[str],
        Option(metavar="INPUT", help="A prepared folder (its validation split), or text files."),
    ],
    window: Annotated[
        int | None,
        Option(min=1, metavar="TOKENS", help="By default the run's own, or 256 for an import."),
    ] = None,
    samples: Annotated[
        int, Option(min=2, max=1024, metavar="S", help="Draws at each position.")
    ] = 16,
    max_windows: Annotated[
        int | None, Option(min=1, metavar="N", help="Score the first N.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, metavar="N", help="Windows at a time.")] = 8,
    text_field: options.TextField = None,
    encoding: options.Encoding = "utf-8",
    skip_broken: options.SkipBroken = False,
    seed: options.Seed = 0,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Score an autoencoder's reconstruction, or a language model's Brier-1 to -4 and BrierLM."""
    import jax

    from calm_jax.core.mesh import make_mesh
    from calm_jax.data.evaluation import evaluation_tokens
    from calm_jax.eval.language_model import evaluate_language_model
    from calm_jax.eval.reconstruction import evaluate_autoencoder
    from calm_jax.eval.windows import Protocol
    from calm_jax.io.load import load
    from calm_jax.models import Autoencoder
    from calm_jax.progress import warn
    from calm_jax.text.readers import Reader

    with jax.set_mesh(make_mesh(mesh)):
        loaded = load(model, dtype=dtype and dtype.value)
        window = window or loaded.window or _DEFAULT_WINDOW
        reader = Reader(text_field, encoding, skip_broken)
        protocol = Protocol(
            window=window,
            samples=samples,
            max_windows=max_windows,
            batch_size=batch_size,
            seed=seed,
        )
        tokens, source = evaluation_tokens(
            data, loaded.tokenizer, model, reader, protocol.tokens_needed
        )
        if source == "train":
            warn(f"{data[0]} has no validation split, so these scores are on its training text.")
        for why, count in reader.skipped.items():
            warn(f"Skipped {count:,} {why} records.")
        if isinstance(loaded.model, Autoencoder):
            result = evaluate_autoencoder(loaded.model, loaded.tokenizer, tokens, protocol)
            text = describe_reconstruction(result)
        else:
            result = evaluate_language_model(loaded.model, loaded.tokenizer, tokens, protocol)
            text = describe_brier(result)
    report({**result, "split": source}, text, as_json)
