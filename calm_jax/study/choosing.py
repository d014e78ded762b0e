"""The selectors of `calm score`, run while a question is being answered."""

from collections.abc import Callable, Sequence

import numpy as np

from calm_jax.answers.banks.attempts import NO_ANSWER, Attempts
from calm_jax.answers.banks.columns import NUMBERS, is_pruned, number
from calm_jax.answers.stats.delivery import features, find_selectors
from calm_jax.answers.stats.learned import fit_predictor
from calm_jax.errors import InputError
from calm_jax.text.columns import Row


def _blind(rows: Sequence[Row], columns: Sequence[str], independent: bool) -> Attempts:
    """As one question's attempts, without the gold and the verdicts."""
    codes: dict[str | None, int] = {None: NO_ANSWER}
    answers = np.array([codes.setdefault(row["answer"], len(codes)) for row in rows])
    return Attempts(
        ids=[""],
        golds=[""],
        domains=[""],
        pair_ids=[""],
        counts=np.array([len(rows)]),
        correct=np.zeros(len(rows), bool),
        answered=answers != NO_ANSWER,
        answers=answers,
        categories=None,
        benign=None,
        numbers={name: np.array([number(r.get(name), name) for r in rows]) for name in columns},
        answer_names=[],
        category_names=[],
        independent=independent,
        texts=None,
    )


def _columns(rows: Sequence[Row]) -> list[str]:
    return [name for name in NUMBERS if any(name in row for row in rows)]


def open_selector(
    name: str, independent: bool, tuning: Sequence[Row] = ()
) -> Callable[[list[Row]], np.ndarray]:
    """From a question's rows to their chances of being returned. `tuning` is to learn from."""
    if name == "learned":
        tuning = [row for row in tuning if not is_pruned(row)]
        if any(0 < row["correct"] < 1 for row in tuning):
            raise InputError(
                "The learned selector needs right or wrong, and the grader gives scores between "
                "0 and 1. Choose another selector."
            )
        known = _columns(tuning)
        table = features(_blind(tuning, known, independent))[name]
        predict = fit_predictor(table, np.array([row["correct"] for row in tuning]))

    def select(rows: list[Row]) -> np.ndarray:
        attempts = _blind(rows, known if name == "learned" else _columns(rows), independent)
        learned = {name: predict(features(attempts)[name])} if name == "learned" else {}
        selector = find_selectors(attempts, learned, seed=0)[name]
        return selector(np.arange(len(rows))[None], len(rows))[0]

    return select
