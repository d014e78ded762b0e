"""Which selectors a bank's columns allow, and how often each delivers a correct answer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calm_jax.answers.banks.attempts import Attempts
from calm_jax.answers.banks.columns import LOWEST_WINDOW, SIGNALS, TAIL
from calm_jax.answers.stats.intervals import FigureTree
from calm_jax.answers.stats.learned import (
    FOLDS,
    auroc,
    calibration,
    held_out_probabilities,
    held_out_splits,
)
from calm_jax.answers.stats.selectors import select_best, select_by_vote
from calm_jax.errors import InputError

# From the [questions, attempts] places of some attempts, and k, to their chances of being returned.
Selector = Callable[[np.ndarray, int], np.ndarray]


def find_selectors(
    attempts: Attempts, predictions: dict[str, np.ndarray], seed: int
) -> dict[str, Selector]:
    answers, answered, numbers = attempts.answers, attempts.answered, attempts.numbers

    def first(places: np.ndarray, _: int) -> np.ndarray:
        # The order of independent attempts is chance, so any of them might have been the first.
        n = places.shape[1]
        return np.broadcast_to(1 / n if attempts.independent else np.arange(n) == 0, places.shape)

    def best(scores: np.ndarray) -> Selector:
        least = np.finfo(float).min
        scores = np.where(answered, np.nan_to_num(scores, nan=least), -np.inf)
        return lambda places, k: select_best(scores[places], k)

    def vote(answers: np.ndarray, weights: np.ndarray) -> Selector:
        return lambda places, k: select_by_vote(answers[places], k, weights[places], seed=seed)

    selectors: dict[str, Selector] = {"first": first}
    confidence = _confidence(attempts)
    if answers is not None:
        selectors["majority"] = vote(answers, np.ones(len(answers)))
        if confidence is not None and not np.any(confidence < 0):
            selectors["weighted"] = vote(answers, confidence)
    scores = {
        "confidence": confidence,
        LOWEST_WINDOW: numbers.get(LOWEST_WINDOW),
        TAIL: numbers.get(TAIL),
        "verifier": numbers.get("verifier_score"),
        **predictions,
    }
    return selectors | {name: best(one) for name, one in scores.items() if one is not None}


def deliver(attempts: Attempts, selector: Selector, k: int) -> np.ndarray:
    """Each question's expected score from k attempts, or from all if it has fewer."""
    chances = np.zeros(len(attempts.correct))
    for places in attempts.rectangles():
        chances[places] = selector(places, min(k, places.shape[1]))
    return np.minimum(attempts.total(chances * attempts.correct), 1)


class Prediction(NamedTuple):
    chances: np.ndarray  # of each attempt's being correct
    quality: FigureTree


def features(attempts: Attempts) -> dict[str, np.ndarray]:
    """The [attempts, features] table of each learned selector."""
    numbers = attempts.numbers
    signals = [numbers[name] for name in SIGNALS if name in numbers]
    length = numbers.get("tokens", numbers.get("characters"))
    lengths = [] if length is None else [np.log1p(np.abs(length))]
    columns = {"learned": [*signals, *lengths, attempts.answered], "length_only": lengths}
    return {name: np.column_stack(table) for name, table in columns.items() if table}


def predict(attempts: Attempts, by_domain: bool, seed: int) -> dict[str, Prediction]:
    """From all runtime signals, and as a baseline from the length alone."""
    if not _can_learn(attempts):
        return {}
    if by_domain and len(set(attempts.domains)) < 2:
        raise InputError("`split` domain needs a 'domain' column with two or more values.")
    questions, domains = attempts.spread(attempts.groups), None
    if by_domain:
        domains = attempts.spread(np.unique(attempts.domains, return_inverse=True)[1])
    return _predict_together([attempts], questions, domains, seed)[0]


def predict_across(systems: Sequence[Attempts], seed: int) -> list[dict[str, Prediction]]:
    """Each system's, fitted on other systems and other questions, by the columns that all have."""
    common = set.intersection(*(set(one.numbers) for one in systems))
    if len(systems) < 2 or common.isdisjoint(SIGNALS):
        raise InputError("`split` model needs two or more systems that have a signal in common.")
    alike = [
        dataclasses.replace(one, numbers={name: one.numbers[name] for name in common})
        for one in systems
    ]
    problems = [[p or q for p, q in zip(one.pair_ids, one.ids, strict=True)] for one in systems]
    counts = np.concatenate([one.counts for one in systems])
    questions = np.unique(np.concatenate(problems), return_inverse=True)[1].repeat(counts)
    owners = np.arange(len(systems)).repeat([len(one.correct) for one in systems])
    return _predict_together(alike, questions, owners, seed)


def _can_learn(attempts: Attempts) -> bool:
    if attempts.has_partial_scores:
        return False
    has_signals = attempts.numbers.keys() & SIGNALS
    is_mixed = len(np.unique(attempts.correct[attempts.unpruned])) > 1
    groups = np.unique(attempts.spread(attempts.groups)[attempts.unpruned])
    return bool(has_signals and is_mixed and len(groups) >= FOLDS)


def _predict_together(
    systems: Sequence[Attempts], questions: np.ndarray, held_out: np.ndarray | None, seed: int
) -> list[dict[str, Prediction]]:
    """Without the pruned attempts, which are wrong because of the very signals that it reads."""
    kept = np.concatenate([one.unpruned for one in systems])
    correct = np.concatenate([one.correct for one in systems])[kept]
    owners = np.arange(len(systems)).repeat([len(one.correct) for one in systems])[kept]
    questions, held_out = questions[kept], None if held_out is None else held_out[kept]
    tables = [features(one) for one in systems]
    tests = [test for _, test in held_out_splits(questions, held_out, seed=seed)]
    found: list[dict[str, Prediction]] = [{} for _ in systems]
    for name in tables[0]:
        table = np.concatenate([one[name] for one in tables])[kept]
        chances = held_out_probabilities(table, correct, questions, held_out, seed=seed)
        for place in (place for place, one in enumerate(systems) if _can_learn(one)):
            own = owners == place
            ranks = _ranks_within([test[own] for test in tests if test[own].any()], chances[own])
            facts = correct[own], questions[own]
            quality = {"auroc": auroc(ranks, *facts), **calibration(chances[own], *facts)}
            of_all = np.zeros(len(systems[place].correct))
            of_all[systems[place].unpruned] = chances[own]
            found[place][name] = Prediction(of_all, quality)
    return found


def _ranks_within(folds: list[np.ndarray], scores: np.ndarray) -> np.ndarray:
    """An easy fold is predicted from harder ones, so pooled scores would seem worse than chance."""
    ranks = np.empty(len(scores))
    for fold in folds:
        _, level, ties = np.unique(scores[fold], return_inverse=True, return_counts=True)
        ranks[fold] = (np.cumsum(ties) - ties / 2)[level] / len(level)
    return ranks


def _confidence(attempts: Attempts) -> np.ndarray | None:
    numbers = attempts.numbers
    if "confidence" in numbers or "log_probability" not in numbers:
        return numbers.get("confidence", numbers.get("agreement"))
    # Only ratios within a question matter, and another tool's sums over tokens would underflow.
    logarithms = numbers["log_probability"]
    return np.exp(logarithms - attempts.spread(np.fmax.reduceat(logarithms, attempts.starts)))
