"""`calm sweep`"""

from typing import Annotated

from typer import Argument, Option

import calm_jax
from calm_jax.cli import options
from calm_jax.cli.output import columns, report
from calm_jax.cli.runtime import join_hosts


def command(
    sweep: Annotated[
        str,
        Argument(help="A shipped sweep such as tiny-head, a sweep's file, or a CONFIG to vary."),
    ],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE[,VALUE]...]...", help="Changes. Commas make an axis."),
    ] = None,
    data: Annotated[
        list[str] | None, Option(metavar="DIR", help="A prepared folder. Repeat it to mix.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The sweep's folder. An existing sweep resumes.")
    ] = None,
    valid: Annotated[
        list[str] | None,
        Option(metavar="INPUT", help="Text to score on. By default the first --data's validation."),
    ] = None,
    autoencoder: Annotated[
        str | None, Option(metavar="MODEL", help="Use this one instead of training any.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the cells and their FLOPs, and train nothing.")
    ] = False,
    batch_size: Annotated[int | None, Option(min=1, metavar="N", help="Windows in a step.")] = None,
    seed: options.RunSeed = None,
    dtype: options.Dtype = None,
    mesh: options.Mesh = None,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
) -> None:
    """Train and score a grid of configs, and write one table and plot."""
    given = options.arguments(locals(), "distributed", "coordinator", "processes", "process_id")
    join_hosts(distributed, coordinator, processes, process_id)  # before JAX is imported
    result = calm_jax.run_sweep(**given)
    if dry_run:
        rows = ([*c["labels"].values(), f"{c['train_flops']:.2e}", c["run"]] for c in result.cells)
        text = columns([[*result.cells[0]["labels"], "FLOPs", "run"], *rows])
        return report(result, f"{text}\nIn all: {result.train_flops:.2e} FLOPs", as_json)
    from calm_jax.sweep.report import table

    text = columns(table(result.cells, rounded=True))
    report(
        result,
        f"{text}\nTable: {result.table}\nPlot:  {result.get('scaling_plot', result.plot)}",
        as_json,
    )
