"""A bank's columns, and how their cells are read."""

import contextlib
import math
import re

from calm_jax._util.types import Json
from calm_jax.answers.tasks.grading import Score, as_score
from calm_jax.errors import InputError
from calm_jax.text.cells import label
from calm_jax.text.columns import Row

FORMAT_VERSION = 1
NO_ATTEMPT = "If this row is a total or a remark, and no attempt, delete it."

STOP_REASONS = ("eos", "stop", "length")
DEADLINE = "deadline"  # the stop reason of a study's question without any attempt in time
PRUNED = "pruned"  # that of an attempt which a study stopped for its low confidence
TRUNCATED = (
    "length",
    "max_tokens",
    "max_new_tokens",
    "max_output_tokens",
    "model_length",
    "model_context_window_exceeded",
    "repetition",
    "truncated",
    DEADLINE,
    PRUNED,
)
LOWEST_WINDOW, TAIL = "lowest_window", "tail"
SIGNALS = ("log_probability", "entropy", "margin", "agreement", "confidence", LOWEST_WINDOW, TAIL)
_OF_STUDIES = ("returned", "latency", "peak_bytes")
_COSTS = "tokens", "seconds", "verifier_seconds"
_OF_TEMPERATURE = "fallback_share", "signal_temperature"
NUMBERS = (*SIGNALS, *_COSTS, "verifier_score", *_OF_STUDIES, *_OF_TEMPERATURE)
LOST = "\0lost"  # in a row that stands for an attempt which another tool began and has no result of
RECORD = "question_record"  # for a user's grader, in any one of the question's rows

COLUMNS = {
    "system": ("model",),
    "question_id": ("task_id", "problem_id"),
    "attempt": ("trial",),
    "correct": ("is_correct", "passed"),
    "text": ("response", "completion", "output"),
    "texts": ("responses", "completions", "generations"),
    "gold": ("target", "ground_truth", "reference"),
    "question": ("prompt", "problem", "input"),
    # vLLM has both reasons, and a `model` beside a `system` is checked against it.
    **dict.fromkeys(("stop_reason", "finish_reason", "model"), ()),
    **dict.fromkeys(("answer", "grader", "benign", "independent"), ()),
    **dict.fromkeys(("category", "pair_id", "domain", "format_version", "settings"), ()),
    **dict.fromkeys(NUMBERS, ()),
}

_COUNTS = "tokens", "peak_bytes"
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "1.00", "correct", "pass"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "0.00", "incorrect", "fail"), False),
    **dict.fromkeys(_MISSING),
}


def truth(cell: object, column: str) -> bool | None:
    if cell is None or isinstance(cell, bool):
        return cell
    try:
        return _TRUTHS[label(cell).lower()]
    except KeyError:
        raise InputError(
            f"{column} is {label(cell)[:40]!r}. Write true or false, yes or no, or 1 or 0."
        ) from None


def is_cut_off(row: Row) -> bool:
    return ("stop_reason" in row and label(row["stop_reason"]).lower() in TRUNCATED) or (
        "finish_reason" in row and label(row["finish_reason"]).lower() in TRUNCATED
    )


def is_pruned(row: Row) -> bool:
    return "stop_reason" in row and label(row["stop_reason"]).lower() == PRUNED


def verdict_in(cell: object) -> Score | None:
    """Of the column 'correct'."""
    if cell is None or isinstance(cell, bool):
        return cell
    text = label(cell).lower()
    if text in _TRUTHS:
        return _TRUTHS[text]
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= 1:
            return as_score(float(text))
    raise InputError(
        f"correct is {label(cell)[:40]!r}. Write true or false, yes or no, or a score from 0 to 1."
    )


def number(cell: Json, column: str) -> float:
    """NaN if the cell is empty."""
    if cell is None:
        return math.nan
    if column == "tokens" and isinstance(cell, list):
        return len(cell)
    if column in _COUNTS and isinstance(cell, str) and _IN_THOUSANDS.fullmatch(cell.strip()):
        raise InputError(f"{column} is {cell!r}, which may be in thousands. Write a whole number.")
    try:
        return float(cell.replace("−", "-") if isinstance(cell, str) else cell)
    except (ValueError, TypeError, OverflowError):
        if label(cell).lower() in _MISSING:
            return math.nan
        raise InputError(
            f"{column} is {label(cell)[:40]!r}. Write a plain number, such as 1234.5."
        ) from None


def check_version(version: object) -> None:
    if version == FORMAT_VERSION or label(version).removesuffix(".0") in ("", str(FORMAT_VERSION)):
        return
    if not label(version).isdecimal():
        raise InputError(f"format_version is {label(version)[:20]!r}. {NO_ATTEMPT}")
    raise InputError(
        f"The bank has format version {label(version)[:20]}, and this calm-jax reads version "
        f"{FORMAT_VERSION}. Upgrade calm-jax."
    )
