"""A verifier scores attempts from the question and their text. It never gets the gold."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import numpy as np

from calm_jax.answers.attempts import Attempts
from calm_jax.answers.functions import open_function
from calm_jax.errors import InputError
from calm_jax.progress import progress

# It gets a question's attempts together, so that a model can score them as one batch.
Verifier = Callable[[str, list[str]], Sequence[float]]


def open_verifier(name: str) -> Verifier:
    """From a user's `function(question, text)`, which returns more for a better attempt."""
    function = open_function(name)
    return lambda question, texts: [function(question, text) for text in texts]


def verify(attempts: Attempts, verifier: Verifier) -> Attempts:
    """Adds verifier_score and verifier_seconds. An attempt without an answer is not scored."""
    if attempts.texts is None:
        raise InputError("A verifier needs the attempts' 'text'. Add it, or a 'verifier_score'.")
    scores, seconds = np.full(len(attempts.correct), np.nan), np.zeros(len(attempts.correct))
    with progress("Verifying", len(attempts.ids)) as advance:
        for start, (question, texts) in zip(attempts.starts, attempts.texts, strict=True):
            if len(places := np.flatnonzero(attempts.answered[start : start + len(texts)])):
                began = time.perf_counter()
                result = verifier(question, [texts[place] for place in places])
                scores[start + places] = _scores(result, len(places))
                seconds[start + places] = (time.perf_counter() - began) / len(places)
            advance(1)
    added = {"verifier_score": scores, "verifier_seconds": seconds}
    return dataclasses.replace(attempts, numbers=attempts.numbers | added)


def _scores(result: Sequence[float], count: int) -> list[float]:
    try:
        return [float(score) for score, _ in zip(result, range(count), strict=True)]
    except (TypeError, ValueError):
        raise InputError(
            f"The verifier gave {repr(result)[:60]}. It must return a number for each attempt."
        ) from None
