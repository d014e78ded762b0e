"""Graders: from an attempt's text and the gold answer to a verdict."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from calm_jax.answers.tasks.equivalence import equivalent
from calm_jax.answers.tasks.extraction import find_text
from calm_jax.answers.tasks.functions import open_function
from calm_jax.answers.tasks.golds import (
    GRADERS,
    MATHEMATICAL,
    Gold,
    UnreadableGold,
    finder,
    golds,
    read_gold,
    readable,
)
from calm_jax.errors import InputError


class Grade(NamedTuple):
    """What an attempt answered, or None if nothing could be read, and whether that is right."""

    answer: str | None
    correct: bool


class Verdict(Grade):
    """From a grader that names no answer, so that `answer` is only our reading of the text."""


Grader = Callable[[str, Gold], Grade]


def grade(
    text: str, gold: str | Sequence[str], grader: str = "auto", relative_tolerance: float = 0
) -> Grade:
    r"""Reads the answer in a model's `text`, and compares it with `gold`.

    Args:
        text: The whole reply, with any thinking.
        gold: The right answer or a solution that declares it, or several of which any counts.
            Several that are wanted together are one text, such as "[1, 2]" or "A,C".
        grader: "number", "math", "choice" or "exact". "auto" goes by the form of `gold`.
        relative_tolerance: A number within this share of the gold is correct.

    >>> grade("She makes $1,200.00 a day.", "1200")
    Grade(answer='1200', correct=True)
    >>> grade(r"So it is \boxed{\dfrac{1}{\sqrt 2}}.", r"\frac{\sqrt{2}}{2}").correct
    True
    """
    if isinstance(gold, str):
        return _grade_against(text, *read_gold(gold, grader), relative_tolerance)
    by_kind = sorted(readable(tuple(gold), grader), key=lambda one: GRADERS.index(one[0]))
    grades = [_grade_against(text, *one, relative_tolerance) for one in by_kind]
    answer = next((one.answer for one in grades if one.answer is not None), None)
    return Grade(answer, any(one.correct for one in grades))


def _grade_against(text: str, grader: str, expected: str, tolerance: float) -> Grade:
    answer = finder(grader, expected)(text)
    if answer is None or answer == expected or grader not in MATHEMATICAL:
        return Grade(answer, answer == expected)
    verdict = equivalent(answer, expected, tolerance)
    return Grade(None if verdict is None else answer, bool(verdict))


def open_grader(name: str, relative_tolerance: float = 0) -> Grader:
    """One of `GRADERS`, or a user's `function(text, gold)`, which is given one gold at a time.

    That returns whether the text is correct, or the answer that it read and whether it is correct.
    """
    if name in GRADERS:
        return functools.partial(grade, grader=name, relative_tolerance=relative_tolerance)
    if ":" not in name:
        raise InputError(f"`grader` is one of {', '.join(GRADERS)}, or FILE.py:NAME, not {name}.")
    if relative_tolerance:
        raise InputError(f"`relative_tolerance` is for our graders, and {name} compares by itself.")
    function = open_function(name)

    def grader(text: str, gold: Gold) -> Grade:
        results = [function(text, one) for one in golds(gold)]
        pairs = [r if isinstance(r, tuple) and len(r) == 2 else (..., r) for r in results]
        for result, (_, correct) in zip(results, pairs, strict=True):
            if not isinstance(correct, int | float | np.generic) or correct not in (0, 1):
                raise InputError(
                    f"{name} returned {repr(result)[:60]}. Return True, False or (answer, correct)."
                )
        answer, correct = pairs[0][0], any(correct for _, correct in pairs)
        if answer is ...:
            return Verdict(_vote(text, gold), correct)
        return Grade(None if answer is None else str(answer), correct)

    return grader


def _vote(text: str, gold: Gold) -> str | None:
    try:
        answer = finder(*read_gold(golds(gold)[0]))(text)
    except UnreadableGold:  # but for the user's grader
        answer = None
    return answer or find_text(text)
