"""Reads a gold as the answer that a right reply would give."""

import functools
import json
import re
from collections.abc import Callable
from typing import TypeAlias

from calm_jax._util.types import Json
from calm_jax.answers.tasks import extraction
from calm_jax.answers.tasks.choices import find_choice, find_choices
from calm_jax.answers.tasks.numbers import LATEX_TEXT, WHOLE, as_number
from calm_jax.answers.tasks.units import split_unit
from calm_jax.errors import InputError
from calm_jax.text.cells import label

_FINDERS: dict[str, Callable[[str], str | None]] = {
    "number": functools.partial(extraction.find_number, or_expression=True),
    "math": extraction.find_expression,
    "choice": find_choice,
    "exact": extraction.find_text,
}
GRADERS = ("auto", *_FINDERS)
MATHEMATICAL = ("number", "math")

_LONGEST_TEXT = 200  # characters that a reply might be expected to repeat word for word
_SPACED = re.compile(r"-?[1-9]\d{0,2}(?:[ \xa0\u2009\u202f]\d{3})+")
_MARKS = re.compile(r"\A(?:=>|->|[#=:•→]++|[<>]{2,}+) *+| *+(?:(?<= )#++|[<>]{2,}+|。)\Z")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]++[!?]")
_LABEL = re.compile(r"(?i)\A(?:ans|result|solution|output|gold|target|label|final)\b ?[:=] *+")
_LETTERS = re.compile(r"[A-Z](?:(?:,? and |[,;、] ?| )[A-Z])++|[A-J]{2,}")
_LETTER_AND_TEXT = re.compile(r"(?:\(?([A-J])\) [\w$\\].*|(?i:option|choice) \(?([A-Z])\)?)")
_OF_FORMULAS = re.compile(r"\\[a-zA-Z]|[\^=]")
_TWO_WORDS = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}+ [a-zA-Z]{2}")

Gold: TypeAlias = str | tuple[str, ...]  # one right answer, or several


class UnreadableGold(InputError):
    """No reply could be correct against this gold."""


@functools.lru_cache(2**16)
def read_gold(gold: str, grader: str = "auto") -> tuple[str, str]:
    """The grader, and the answer that it will accept. `gold` may be a worked solution.

    The gold's answer is read as a reply's would be, so a reply that gives it is correct.
    """
    if grader not in GRADERS:
        raise InputError(f"There is no grader {grader[:40]!r}. Choose among {', '.join(GRADERS)}.")
    if WHOLE.fullmatch(gold) and grader in ("auto", "number"):
        return "number", gold
    if _SPREADSHEET_ERROR.fullmatch(gold):
        raise UnreadableGold(f"The gold is {gold}, a spreadsheet's error.")
    stated = _stated(gold)
    kind = _grader_for(stated) if grader == "auto" else grader
    if kind == "exact":
        is_solution = grader == "auto" and len(stated) > _LONGEST_TEXT
        is_marked = grader == "auto" and stated != extraction.final_answer(gold)
        expected = None if is_solution else extraction.find_text(stated if is_marked else gold)
    elif kind == "choice":
        expected = _letters(stated) or find_choice(gold)
    elif _is_mathematics(stated) or len(stated) == 1:
        expected = as_number(stated) or _read_from_a_box(stated, kind)
    else:
        expected = _FINDERS[kind](gold)
    if expected is None:
        raise UnreadableGold(f"The grader {kind!r} finds no answer in the gold {gold[:60]!r}.")
    return kind, expected


def finder(grader: str, expected: str) -> Callable[[str], str | None]:
    """What reads a reply. The gold's form chooses it, and its value plays no part."""
    if grader == "choice" and "," in expected:
        return find_choices
    if grader == "exact" and expected in extraction.YES_OR_NO:
        return extraction.find_yes_or_no
    return _FINDERS[grader]


def readable(gold: Gold, grader: str) -> list[tuple[str, str]]:
    """`read_gold` of each gold that can be read. If there is none, that is an error."""
    readings, faults = [], []
    for one in golds(gold):
        try:
            readings.append(read_gold(one, grader))
        except UnreadableGold as fault:
            faults.append(fault)
    if not readings:
        raise faults[0] if faults else InputError("The list of golds is empty. Give at least one.")
    return readings


def require_mostly_readable(unreadable: int, total: int, example: str) -> None:
    if 2 * unreadable > total:
        raise InputError(
            f"No reply could match {unreadable:,} of {total:,} golds. {example} Mend the golds, "
            "name their column with `columns`, or choose another `grader`."
        )


def golds(gold: Gold) -> tuple[str, ...]:
    return (gold,) if isinstance(gold, str) else gold


def as_gold(cell: Json) -> Gold:
    """A list holds several right answers."""
    if isinstance(cell, dict) or (isinstance(cell, list) and {*map(type, cell)} & {list, dict}):
        raise InputError(
            f"gold is a {type(cell).__name__}, {str(cell)[:40]}. Say where in it the right answer "
            "is with `columns`, as in gold=answer.value."
        )
    if not isinstance(cell, list):
        return label(cell)
    golds = tuple(filter(None, map(label, cell)))
    return golds if len(golds) > 1 else "".join(golds)


def as_one_answer(cell: Json) -> str | None:
    """A list of numbers or of letters, whose entries may be wanted together, as one text."""
    if not isinstance(cell, list) or len(cell) < 2:
        return None
    if all(type(entry) in (int, float) for entry in cell):
        return f"[{', '.join(map(label, cell))}]"
    letters = sorted(set(map(label, cell)))
    are_letters = len(letters) > 1 and all(re.fullmatch("[A-Z]", one) for one in letters)
    return ",".join(letters) if are_letters else None


def both_spellings(entries: list[Json]) -> str:
    """Advice for a list that `as_one_answer` takes, and whose meaning is in doubt."""
    alternatives = [f"({one})" if isinstance(one, str) else label(one) for one in entries[:10]]
    return (
        f"If all its entries are wanted, write the text {json.dumps(as_one_answer(entries[:10]))}. "
        f"If any one counts, write {json.dumps(alternatives)}."
    )


def _stated(gold: str) -> str:
    """The answer in a gold, without what a data set or a tool has left around it."""
    stated = extraction.final_answer(gold)
    stated = _MARKS.sub("", _LABEL.sub("", stated)) or stated
    if _SPACED.fullmatch(stated):  # as a spreadsheet writes thousands
        return "".join(stated.split())
    return extraction.outside_marks(stated) or stated


def _grader_for(stated: str) -> str:
    text = extraction.bare(LATEX_TEXT.sub(r"\1", stated))
    if as_number(text):
        return "number"
    letters = _letters(stated)
    # Letters out of order may be a word or a sequence.
    if letters and ("," not in letters or letters == ",".join(re.findall("[A-Z]", stated))):
        return "choice"
    return "math" if _is_mathematics(stated) else "exact"


def _letters(stated: str) -> str | None:
    plain = LATEX_TEXT.sub(r"\1", stated).strip()
    if _LETTERS.fullmatch(plain):
        return find_choices(plain)
    labelled = _LETTER_AND_TEXT.fullmatch(plain)
    if labelled:
        return labelled[1] or labelled[2]
    letter = extraction.bare(plain).strip("()")
    return find_choice(letter) if len(letter) == 1 else None


def _is_mathematics(stated: str) -> bool:
    if not any(map(str.isalnum, stated)):
        return False
    if extraction.is_expression(split_unit(stated).value):
        return True
    outside_text = LATEX_TEXT.sub("", stated)
    return bool(_OF_FORMULAS.search(outside_text)) and not _TWO_WORDS.search(outside_text)


def _read_from_a_box(stated: str, grader: str) -> str | None:
    reply = rf"\boxed{{{stated}}}"
    is_whole = extraction.final_answer(reply) == stated  # as it is not if a brace is missing
    return _FINDERS[grader](reply) if is_whole else None
