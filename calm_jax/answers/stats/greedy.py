"""A posterior whose prior has seen each question's greedy answer."""

from collections.abc import Iterator, Mapping

import numpy as np

from calm_jax.answers.banks.attempts import Attempts
from calm_jax.answers.stats.comparison import shared_questions
from calm_jax.answers.stats.intervals import FigureTree
from calm_jax.answers.stats.posterior import Prior, beta_posterior
from calm_jax.errors import InputError
from calm_jax.text.cells import listed


def greedy_posterior(
    name: str, attempts: Attempts, greedy: Mapping[str, Attempts], prior: Prior
) -> FigureTree:
    """A greedy answer counts as one more attempt, however often it was repeated."""
    if name not in greedy and len(greedy) > 1:
        raise InputError(
            f"`greedy` has the systems {listed(greedy)}, and none is named {name}. Give it one "
            "system for all, or one with the name of each."
        )
    answers = greedy.get(name) or next(iter(greedy.values()))
    ours, theirs = shared_questions([attempts, answers])
    if not len(ours):
        raise InputError(f"`greedy` answers none of the questions of {name}.")
    right, count = attempts.successes.copy(), attempts.counts.copy()
    right[ours] += answers.correct[answers.starts[theirs]].astype(np.int64)
    count[ours] += 1
    return {"accuracy": beta_posterior(right, count, prior), "questions": len(ours)}


def disagreements(greedy: Mapping[str, Attempts]) -> Iterator[str]:
    for name, one in greedy.items():
        mixed = np.count_nonzero(one.successes % one.counts)
        if mixed:
            yield (
                f"{name} may not be greedy: at {mixed:,} of {len(one.ids):,} questions some of its "
                "answers are right and some wrong. The prior takes the first."
            )
