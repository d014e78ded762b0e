"""`calm study`"""

from typing import Annotated, Any

from typer import Argument, Option

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.output import columns, report


def command(
    study: Annotated[str, Argument(help="A study's YAML file, or tiny-study or smollm2-study.")],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Changes, such as deadline=2 or kv=exact,k4v2."),
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The study's folder. An existing study resumes.")
    ] = None,
    shard: Annotated[
        str, Option(metavar="I/N", help="This worker's cells. Count from 0 or from 1.")
    ] = "0/1",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and list the cells, and run none.")
    ] = False,
    batch_size: Annotated[
        int | None, Option(min=1, metavar="N", help="The most attempts at a time.")
    ] = None,
    seed: options.RunSeed = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    as_json: options.Json = False,
) -> None:
    """Find which weights, cache, attempts and selector deliver the most within a budget."""
    given: Any = options.arguments(locals()) | {"shard": options.shard(shard)}
    result = calm_jax.run_study(**given)
    if dry_run:
        names = "\n".join(cell["name"] for cell in result.cells)
        return report(result, f"{names}\n\n{result.forecast['sentence']}", as_json)
    reasons = [f"{cell['name']}: {cell['reason']}" for cell in result.cells if cell["reason"]]
    lines = [columns(result.overview), *reasons, result.recommendation["sentence"]]
    if result.unreadable_golds:
        lines.append(f"Questions left out for their golds: {result.unreadable_golds:,}.")
    report(result, "\n\n".join([*lines, f"Report: {result.report}"]), as_json)
