"""A verifier scores attempts from the question and their text. It never gets the gold."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from calm_jax._util.progress import progress
from calm_jax.answers.banks.attempts import Attempts
from calm_jax.errors import InputError
from calm_jax.text.columns import Row

# It gets a question's attempts together, so that a model can score them as one batch.
Verifier = Callable[[str, list[str]], Sequence[float]]


@runtime_checkable
class Compiles(Protocol):
    """A `Verifier` with work to do once, which is no part of an attempt's cost."""

    def compile(self, question: str, texts: list[str]) -> None: ...


def names_function(name: str) -> bool:
    """Whether `name` is FILE.py:NAME or module:NAME, and so not a model."""
    source, _, attribute = name.rpartition(":")
    return name.endswith(".py") or (bool(source) and attribute.isidentifier())


def function_verifier(function: Callable[[str, str], float]) -> Verifier:
    """From a user's `function(question, text)`, which returns more for a better attempt."""
    return lambda question, texts: [function(question, text) for text in texts]


def verify(attempts: Attempts, verifier: Verifier) -> Attempts:
    """Adds verifier_score and verifier_seconds. An attempt without an answer is not scored."""
    if attempts.texts is None:
        raise InputError("A verifier needs the attempts' 'text'. Add it, or a 'verifier_score'.")
    for name, (question, _) in zip(attempts.ids, attempts.texts, strict=True):
        if not question:
            raise InputError(
                f"A verifier needs each question's text, and {name!r} has none. Add a 'question' "
                "or 'prompt' column."
            )
    scores, seconds = np.full(len(attempts.correct), np.nan), np.zeros(len(attempts.correct))
    with progress("Verifying", len(attempts.ids)) as advance:
        for start, (question, texts) in zip(attempts.starts, attempts.texts, strict=True):
            places = np.flatnonzero(attempts.answered[start : start + len(texts)])
            if len(places):
                chosen = [texts[place] for place in places]
                scores[start + places], seconds[start + places] = timed(verifier, question, chosen)
            advance(1)
    added = {"verifier_score": scores, "verifier_seconds": seconds}
    return dataclasses.replace(attempts, numbers=attempts.numbers | added)


def timed(verifier: Verifier, question: str, texts: list[str]) -> tuple[list[float], float]:
    """The scores, and the seconds that each took."""
    if isinstance(verifier, Compiles):
        verifier.compile(question, texts)
    began = time.perf_counter()
    scores = _scores(verifier(question, texts), len(texts))
    return scores, (time.perf_counter() - began) / len(texts)


def _scores(result: Sequence[float], count: int) -> list[float]:
    try:
        return [float(score) for score, _ in zip(result, range(count), strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            f"The verifier gave {repr(result)[:60]}. It must return a number for each attempt."
        ) from None


def verified(verifier: Verifier, row: Row) -> Row:
    """An attempt without an answer cannot be selected, and so is not scored."""
    if row["answer"] is None:
        return {"verifier_score": None, "verifier_seconds": 0.0}
    [score], seconds = timed(verifier, row["question"], [row["text"]])
    return {"verifier_score": score if math.isfinite(score) else None, "verifier_seconds": seconds}
