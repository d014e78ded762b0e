"""`calm prepare`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from calm_jax.cli import options
from calm_jax.cli.output import report


def command(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write.")],
    valid: Annotated[
        list[str] | None, Option(metavar="INPUT", help="Validation text. May be repeated.")
    ] = None,
    hold_out: Annotated[
        bool, Option(help="Without --valid, keep every 20th document for validation.")
    ] = True,
    tokenizer: Annotated[
        str | None,
        Option(
            help="A tokenizer.json, its folder, or a Hugging Face name. By default one is trained."
        ),
    ] = None,
    vocab_size: Annotated[
        int, Option(max=2**24, metavar="N", help="The size of a tokenizer that is trained.")
    ] = 2048,
    text_field: options.TextField = None,
    encoding: options.Encoding = "utf-8",
    skip_broken: options.SkipBroken = False,
    as_json: options.Json = False,
) -> None:
    """Turn text, JSON, JSON Lines, CSV or Parquet into token shards."""
    from calm_jax.data.prepare import prepare
    from calm_jax.text.readers import Reader
    from calm_jax.text.tokenizer import Tokenizer

    result = prepare(
        inputs,
        out,
        valid=valid or (),
        hold_out=hold_out,
        tokenizer=Tokenizer.open(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        reader=Reader(text_field, encoding, skip_broken),
    )
    lines = [f"Prepared {out}, with a vocabulary of {result['vocab_size']:,}."]
    for split in "train", "valid":
        lines.append(
            "  {}: {documents:,} documents, {tokens:,} tokens".format(split, **result[split])
        )
    lines += [f"  skipped: {count:,} {why}" for why, count in result["skipped_as"].items()]
    report(result, "\n".join(lines), as_json)
