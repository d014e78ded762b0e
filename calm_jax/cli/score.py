import calm_jax
from calm_jax.cli import options
from calm_jax.cli.flags import spelled, with_flags
from calm_jax.cli.output import columns, report
from calm_jax.settings.scoring import Scoring


@with_flags
def command(settings: Scoring, as_json: options.Json = False) -> None:
    """Score repeated attempts: what is found, what repeats and what a selector delivers."""
    from calm_jax.answers.report.summary import LEGEND

    scores = calm_jax.score_banks(**settings.keywords())
    parts = [f"{title}\n{columns(rows)}" for title, rows in scores.tables]
    parts.append(LEGEND)
    if scores.graded:
        parts.append(f"Graded: {scores.graded}")
    if scores.report:
        parts.append(f"Report: {scores.report}")
    notes = [spelled(note) for note in scores.notes]
    report(scores | {"notes": notes}, "\n\n".join(parts), as_json)
