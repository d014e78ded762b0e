import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import columns, report
from calm_jax.cli.runtime import join_hosts
from calm_jax.settings.experiments import Sweeping


@with_flags
def command(
    settings: Sweeping,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
    as_json: options.Json = False,
) -> None:
    """Train and score a grid of configs, and write one table and plot."""
    join_hosts(distributed, coordinator, processes, process_id)  # before JAX is imported
    from calm_jax.sweep.report import table

    result = calm_jax.run_sweep(**settings.keywords())
    if settings.dry_run:
        rows = ([*c["labels"].values(), f"{c['train_flops']:.2e}", c["run"]] for c in result.cells)
        text = columns([[*result.cells[0]["labels"], "FLOPs", "run"], *rows])
        text += f"\nIn all: {result.train_flops:.2e} FLOPs"
        if result.teacher_flops:
            text += f", and the teacher's {result.teacher_flops:.2e}"
        return report(result, text, as_json)
    text = columns(table(result.cells, rounded=True))
    plot = result.scaling_plot or result.plot
    report(result, f"{text}\nTable: {result.table}\nPlot:  {plot}", as_json)
