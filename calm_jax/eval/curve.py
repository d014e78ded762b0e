"""The accuracy–collision curve: what a lower temperature gains in matches and loses in variety."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path
from calm_jax.decode.sampler import Sampler
from calm_jax.eval.language_model import evaluate_language_model
from calm_jax.eval.windows import EvalSettings
from calm_jax.models.base import LanguageModel
from calm_jax.text.tokenizer import Tokenizer


def evaluate_curve(
    model: LanguageModel,
    tokenizer: Tokenizer,
    tokens: np.ndarray,
    protocol: EvalSettings,
    samplers: Sequence[Sampler],
) -> list[dict[str, Any]]:
    """A point for each distinct sampler. Like BrierLM, its two means are geometric over n-grams."""
    for sampler in samplers:
        sampler.check(model)
    points: dict[Any, dict[str, Any]] = {}
    for sampler in samplers:
        budget = sampler.budget if sampler.draws_candidates(model) else None
        if (sampler.temperature, budget) not in points:
            point = evaluate_language_model(model, tokenizer, tokens, protocol, sampler)
            means = {f"mean_{n}": _geometric_mean(point[n]) for n in ("accuracy", "collision")}
            points[sampler.temperature, budget] = {**point, "candidates": budget, **means}
    return list(points.values())


def _geometric_mean(rates: list[float | None]) -> float:
    known = [rate for rate in rates if rate is not None]
    return math.prod(known) ** (1 / len(known))


def plot_curve(points: Sequence[dict[str, Any]], path: Path) -> None:
    with figure(path) as [axes]:
        ordered = sorted((100 * p["mean_collision"], 100 * p["mean_accuracy"]) for p in points)
        axes.plot(*zip(*ordered, strict=True), marker="o")
        for point in points:
            label = f"T={point['temperature']:.2g}"
            label += f", N={point['candidates']}" if point["candidates"] else ""
            at = 100 * point["mean_collision"], 100 * point["mean_accuracy"]
            axes.annotate(label, at, xytext=(4, -10), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Collision rate, %", ylabel="Accuracy, %")
        axes.margins(0.15)
