"""Two cells that are done, set against each other question by question."""

from calm_jax._util.results import Result, result
from calm_jax._util.types import JsonObject
from calm_jax.answers.stats import comparison
from calm_jax.answers.stats.figures import ScoreSettings
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.study.causes import main_cause, split_difference
from calm_jax.study.outcome import Outcome


@result
class Contest(Result):
    """What `first` delivers, less what `second` does."""

    first: str
    second: str
    difference: Estimate
    verdict: str
    by_vote: Estimate | None  # the difference by a majority vote, if their selectors differ
    accuracy: JsonObject  # the difference and the verdict for one attempt
    flips: dict[str, list[str]]  # the ids of the questions gained and lost


@result
class Effect(Contest):
    """A compressed cell against its reference."""

    causes: dict[str, Estimate] | None
    cause: str | None


def compare_cells(first: Outcome, second: Outcome) -> Contest:
    assert first.figures
    assert second.figures
    places = comparison.shared_questions([first.figures.attempts, second.figures.attempts])
    scoring = ScoreSettings(tolerance=first.cell.settings.tolerance)
    found = comparison.compare(first.figures, second.figures, places, scoring)
    delivered = found["differences"]["delivered_from_all/returned"]
    voted = found["differences"].get("delivered_from_all/majority")
    select_alike = first.record["selector"] == second.record["selector"]
    return Contest(
        first=first.cell.name,
        second=second.cell.name,
        difference=delivered["difference"],
        verdict=delivered["verdict"],
        by_vote=voted["difference"] if voted and not select_alike else None,
        accuracy=found["differences"]["accuracy"],
        flips=found["flips"],
    )


def explain(cell: Outcome, reference: Outcome) -> Effect:
    assert cell.figures
    assert reference.figures
    cut_short = cell.cut_short() | reference.cut_short()
    parts = split_difference(cell.figures, reference.figures, cut_short)
    cause = main_cause(parts) if parts else None
    return Effect(**compare_cells(cell, reference), causes=parts, cause=cause)
