"""From banks to every figure that they allow."""

import dataclasses
from typing import Any

import numpy as np

from calm_jax.answers.banks.reader import Banks
from calm_jax.answers.banks.verifier import Verifier, verify
from calm_jax.answers.stats import comparison
from calm_jax.answers.stats.delivery import predict_across
from calm_jax.answers.stats.figures import Figures
from calm_jax.answers.stats.greedy import disagreements, greedy_posterior
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.answers.stats.posterior import UNIFORM
from calm_jax.answers.stats.weighting import require_weighable
from calm_jax.errors import InputError
from calm_jax.settings.scoring import ScoreSettings
from calm_jax.text.cells import listed

SCORES_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Scores:
    """Trees whose figures are `Estimate`s."""

    systems: dict[str, Figures]
    comparisons: list[dict[str, Any]]
    pairs: list[dict[str, Any]]
    rankings: dict[str, Any]
    notes: list[str]
    settings: ScoreSettings


def compute_scores(
    banks: Banks,
    settings: ScoreSettings | None = None,
    verifier: Verifier | None = None,
    greedy: Banks | None = None,
) -> Scores:
    """A `verifier` needs banks that were read with `keep_texts`."""
    settings, notes = settings or ScoreSettings(), list(banks.notes)
    if settings.baseline is not None and settings.baseline not in banks.systems:
        raise InputError(f"`baseline` must be one of the systems: {listed(banks.systems)}.")
    if settings.task_weights is not None:
        require_weighable(settings.task_weights, banks.systems)
    verified = [verify(one, verifier) if verifier else one for one in banks.systems.values()]
    fitted: Any = [None] * len(verified)
    if settings.split == "model":
        fitted = predict_across(verified, settings.seed)
    systems = {
        name: Figures(name, attempts, settings, predictions)
        for name, attempts, predictions in zip(banks.systems, verified, fitted, strict=True)
    }
    notes += [*greedy.notes, *disagreements(greedy.systems)] if greedy else []
    for name, figures in systems.items():
        if greedy and (posterior := figures.tree.get("posterior")):
            prior = settings.prior or UNIFORM
            posterior["greedy"] = greedy_posterior(name, figures.attempts, greedy.systems, prior)
    notes += [note for figures in systems.values() for note in figures.notes]
    for name, figures in systems.items():
        scores = figures.attempts.numbers.get("verifier_score")
        if scores is not None and (gaps := np.isnan(scores[figures.attempts.answered]).sum()):
            notes.append(
                f"The verifier has no score for {gaps:,} of the answers of {name}, as when one "
                "exceeds its context. They rank last."
            )
    comparisons = []
    for a, b in comparison.choose_pairs(list(systems), settings.baseline):
        both = banks.systems[a], banks.systems[b]
        places = comparison.shared_questions(both)
        if (shared := len(places[0])) < max(len(one.ids) for one in both):
            notes.append(f"{a} and {b} share {shared:,} questions, and are compared on no others.")
        if shared:
            result = comparison.compare(systems[a], systems[b], places, settings)
            comparisons.append({"first": a, "second": b, **result})
    pairs = [
        {"system": name, **result}
        for name, figures in systems.items()
        for result in comparison.compare_statements(figures, settings)
    ]
    rankings = comparison.rank_systems(banks.systems)
    return Scores(systems, comparisons, pairs, rankings, notes, settings)


def with_intervals(tree: dict[str, Any]) -> dict[str, Any]:
    return {**_values(tree), "intervals": _intervals(tree)}


def _values(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _values(branch) for key, branch in tree.items()}
    if isinstance(tree, list):
        return [_values(branch) for branch in tree]
    return tree.value if isinstance(tree, Estimate) else tree


def _intervals(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: found for key, branch in tree.items() if (found := _intervals(branch))}
    if isinstance(tree, list):
        return [found for branch in tree if (found := _intervals(branch))]
    return [tree.low, tree.high] if isinstance(tree, Estimate) else None
