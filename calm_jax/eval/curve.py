"""The accuracy–collision curve: what a lower temperature gains in matches and loses in variety."""

from collections.abc import Sequence

import numpy as np

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path
from calm_jax.decode.sampler import Sampler
from calm_jax.eval.language_model import evaluate_language_model
from calm_jax.eval.scores import BrierScores
from calm_jax.eval.windows import EvalSettings
from calm_jax.models.base import LanguageModel
from calm_jax.text.tokenizer import Tokenizer


def evaluate_curve(
    model: LanguageModel,
    tokenizer: Tokenizer,
    tokens: np.ndarray,
    protocol: EvalSettings,
    samplers: Sequence[Sampler],
) -> list[BrierScores]:
    """A point for each distinct sampler."""
    distinct: dict[tuple[float, int], Sampler] = {}
    for sampler in samplers:
        sampler.check(model)
        budget = sampler.draws_candidates(model) and sampler.budget
        distinct.setdefault((sampler.temperature, budget), sampler)
    return [
        evaluate_language_model(model, tokenizer, tokens, protocol, sampler)
        for sampler in distinct.values()
    ]


def plot_curve(points: Sequence[BrierScores], path: Path) -> None:
    places = [(100 * point.mean_collision, 100 * point.mean_accuracy) for point in points]
    with figure(path) as [axes]:
        axes.plot(*zip(*sorted(places), strict=True), marker="o")
        for point, place in zip(points, places, strict=True):
            label = f"T={point.temperature:.2g}"
            if point.candidates:
                label += f", N={point.candidates}"
            axes.annotate(label, place, xytext=(4, -10), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Collision rate, %", ylabel="Accuracy, %")
        axes.margins(0.15)
