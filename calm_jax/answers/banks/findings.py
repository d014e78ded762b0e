"""What grading shows that may move the figures, and the warnings about it."""

import enum
from collections.abc import Iterator

import numpy as np

_MATTERS = 0.01  # the share of attempts from which a fault gets a warning


class Finding(enum.IntFlag):
    """What grading a row has shown, besides its verdict."""

    WAS_RIGHT = enum.auto()  # by its own verdict, before it was graded again
    WAS_WRONG = enum.auto()
    HOLDS_GOLD = enum.auto()  # wrong, although the gold is among its words
    SEVERAL = enum.auto()  # it declares different choices
    NO_VOTE = enum.auto()  # it has its own verdict, and a text that we cannot read


_ASK = "Ask the model to end with 'Answer:' or \\boxed{}, or give `grader` a function of yours."
_WARNINGS = {
    Finding.HOLDS_GOLD: f"count as wrong, although the gold is among their words. {_ASK}",
    Finding.SEVERAL: "declare several choices, of which the last counts. If the model ran on past "
    "its answer, stop it sooner, or give `grader` a function of yours.",
    Finding.NO_VOTE: "have a verdict, but no answer that can be read, and so no vote. Add the "
    "column 'answer'.",
}


def regraded(found: np.ndarray, correct: np.ndarray) -> dict[str, int] | None:
    """How the verdicts differ from the rows' own, if those were replaced."""
    was_right, was_wrong = found & Finding.WAS_RIGHT > 0, found & Finding.WAS_WRONG > 0
    lost, gained = int(np.sum(was_right & (correct < 1))), int(np.sum(was_wrong & (correct == 1)))
    compared = int(np.sum(was_right | was_wrong))
    if not compared:
        return None
    return {"compared": compared, "differ": lost + gained, "now_wrong": lost, "now_right": gained}


def findings(
    name: str, found: np.ndarray, correct: np.ndarray, cut_off: np.ndarray, unread: np.ndarray
) -> Iterator[str]:
    faults = {
        "were cut off, and count as wrong. Allow them more tokens.": cut_off,
        f"have no answer that can be read. {_ASK}": unread,
        **{what: found & finding for finding, what in _WARNINGS.items()},
    }
    for what, rows in faults.items():
        count = np.count_nonzero(rows)
        if count > _MATTERS * len(rows):
            yield f"{count:,} of {len(rows):,} attempts of {name} ({count / len(rows):.1%}) {what}"
    counts = regraded(found, correct)
    if counts and counts["differ"]:
        yield (
            "Graded again, {differ:,} of {compared:,} verdicts of {0} differ from the file's own: "
            "{now_right:,} are now right and {now_wrong:,} now wrong. `graded` writes them out."
        ).format(name, **counts)
