"""How long a study will take, and how small a difference its questions can show."""

import math
from collections.abc import Sequence

from scipy import special

from calm_jax._util.progress import stderr
from calm_jax._util.results import Result, result
from calm_jax.answers.stats.intervals import Z
from calm_jax.study.settings import Cell, Conditions

_DISAGREEMENT = 0.2
_POWER = 0.8


@result
class Forecast(Result):
    """What is known before any cell has run."""

    detectable_difference: float
    deadline_seconds: float
    sentence: str


def detectable_difference(questions: int, tolerance: float) -> float:
    """That gets its verdict four times in five, if two cells disagree on one question in five."""
    reach = Z + special.ndtri(_POWER)
    difference = tolerance
    for _ in range(8):  # the variance depends a little on the difference
        variance = max(_DISAGREEMENT, difference) - difference**2
        difference = min(tolerance + reach * math.sqrt(variance / questions), 0.5)
    return float(difference)


def _questions(cell: Cell) -> int:
    return cell.settings.tuning_questions + cell.settings.questions


def deadline_seconds(cells: Sequence[Cell]) -> float:
    return sum(cell.deadline * _questions(cell) for cell in cells if cell.has_deadline)


def outlook(settings: Conditions, cells: Sequence[Cell]) -> Forecast:
    least = detectable_difference(settings.questions, settings.tolerance)
    size = f"about {100 * least:.0f} points" if least < 0.5 else "no less than 50 points"
    said = [f"{settings.questions:,} questions can show a difference of {size}."]
    seconds = deadline_seconds(cells)
    if seconds:
        said.append(f"The deadlines add up to {_duration(seconds)}.")
    if cells:
        said.append("The first question will show what setting up and fixed attempts take.")
    return Forecast(detectable_difference=least, deadline_seconds=seconds, sentence=" ".join(said))


def total_seconds(cells: Sequence[Cell], setting_up: float, attempt: float) -> float:
    """If every cell takes `setting_up` seconds, and every fixed attempt takes `attempt`."""
    attempts = sum(_questions(cell) * cell.most_attempts for cell in cells if not cell.has_deadline)
    return len(cells) * setting_up + attempts * attempt + deadline_seconds(cells)


def announce(cells: Sequence[Cell], setting_up: float, attempt: float) -> None:
    stderr.print(
        f"At this pace the cells take {_duration(total_seconds(cells, setting_up, attempt))}, or "
        "less if some are shared or infeasible. Training and compressing come on top."
    )


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:,.1f} hours"
