"""Why a cell delivers more or less than its reference.

The yardstick is a majority vote, because the cells' own selectors may differ. On each question:

- numerical error is the difference between the two votes over equally many attempts;
- attempts is what the further attempts of one side add to its vote;
- selection is the difference in what each cell's own selector adds to its vote.

The three add up to the difference in what was delivered.
"""

from collections.abc import Collection

import numpy as np

from calm_jax.answers.stats.figures import RETURNED, Figures
from calm_jax.answers.stats.intervals import Estimate, paired_difference
from calm_jax.answers.stats.selectors import select_by_vote

CAUSES = {"numerical": "numerical error", "attempts": "attempts", "selection": "selection"}


def split_difference(
    cell: Figures, reference: Figures, cut_short: Collection[str]
) -> dict[str, Estimate] | None:
    """None where attempts depend on each other, so that a subset of them means nothing.

    At the questions in `cut_short`, the deadline left a side only its shortest attempts, or none.
    Those say nothing of numerical error, so the votes' whole difference goes to the attempts.
    """
    sides = cell, reference
    if not all(side.attempts.independent and side.attempts.answers is not None for side in sides):
        return None
    counts = [side.attempts.counts for side in sides]
    equal = np.minimum(*counts) * ~np.isin(cell.attempts.ids, list(cut_short))
    ours, theirs = (_voted(side, equal) for side in sides)
    all_ours, all_theirs = map(_voted, sides, counts)

    def difference(gains: list[np.ndarray], losses: list[np.ndarray]) -> Estimate:
        gained, lost = (np.clip(np.mean(rates, 0), 0, 1) for rates in (gains, losses))
        found = paired_difference(gained, lost, cell.attempts.groups)
        return Estimate(*(len(gains) * x for x in found))

    return {
        "numerical": difference([ours], [theirs]),
        "attempts": difference([all_ours, theirs], [ours, all_theirs]),
        "selection": difference(
            [cell.rates[RETURNED], all_theirs], [all_ours, reference.rates[RETURNED]]
        ),
    }


def main_cause(parts: dict[str, Estimate]) -> str | None:
    """The largest of the parts whose intervals leave out zero."""
    clear = [name for name, part in parts.items() if part.low > 0 or part.high < 0]
    return max(clear, key=lambda name: abs(parts[name].value), default=None)


def _voted(figures: Figures, sizes: np.ndarray) -> np.ndarray:
    """Each question's chance that a vote among so many of its attempts is right."""
    attempts = figures.attempts
    rates = np.zeros(len(sizes))
    assert attempts.answers is not None
    for count, size in set(zip(attempts.counts[sizes > 0], sizes[sizes > 0], strict=True)):
        alike = (attempts.counts == count) & (sizes == size)
        places = attempts.starts[alike, None] + np.arange(count)
        chances = select_by_vote(attempts.answers[places], int(size))
        rates[alike] = (chances * attempts.correct[places]).sum(1)
    return rates
