import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import with_flags
from calm_jax.cli.output import columns, report
from calm_jax.settings.experiments import Studying


@with_flags
def command(settings: Studying, as_json: options.Json = False) -> None:
    """Find which weights, cache, attempts and selector deliver the most within a budget."""
    result = calm_jax.run_study(**settings.keywords())
    if settings.dry_run:
        names = "\n".join(cell["name"] for cell in result.cells)
        return report(result, f"{names}\n\n{result['forecast'].sentence}", as_json)
    reasons = [f"{cell['name']}: {cell['reason']}" for cell in result.cells if cell["reason"]]
    lines = [columns(result.overview), *reasons, result.recommendation.sentence]
    if result.unreadable_golds:
        lines.append(f"Questions left out for their golds: {result.unreadable_golds:,}.")
    report(result, "\n\n".join([*lines, f"Report: {result.report}"]), as_json)
