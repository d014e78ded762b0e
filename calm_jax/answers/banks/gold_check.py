"""Finds the golds that no reply could match, so that they do not pass for a model's faults."""

import collections
import re

from calm_jax._util.types import Json
from calm_jax.answers.banks.source import BankFile, Notes
from calm_jax.answers.tasks.golds import (
    GRADERS,
    Gold,
    UnreadableGold,
    as_gold,
    as_one_answer,
    both_spellings,
    readable,
    require_mostly_readable,
)
from calm_jax.answers.tasks.numbers import as_number
from calm_jax.errors import InputError
from calm_jax.text.cells import label
from calm_jax.text.columns import Row

_ENOUGH = 5  # questions, to tell a form of the golds from a coincidence


class GoldCheck:
    """It is shown each question before that is graded. It passes over a file's own verdicts."""

    def __init__(self, grader: str | None) -> None:
        self._grader = grader
        self._checked: set[tuple[str, Gold]] = set()
        self._faults: dict[tuple[str, Gold], str] = {}
        self._right: set[Gold] = set()
        # The golds that are a reply's answer with the same words around it, and one such answer.
        self._framed: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
        # The lists that are read as one answer, and how many replies give several entries or one.
        self._lists: dict[Gold, list[Json]] = {}
        self._several = 0
        self._single: collections.Counter[Gold] = collections.Counter()

    def with_one_answer(self, row: Row) -> Row:
        """A list of numbers or letters is wanted whole. A user's grader gets each entry."""
        whole = as_one_answer(row["gold"])
        if not whole or (self._grader or "auto") not in GRADERS:
            return row
        is_vector = whole.startswith("[")  # which a reply may put in either kind of brackets
        gold = [whole, f"({whole[1:-1]})"] if is_vector else whole
        self._lists[as_gold(gold)] = row["gold"]
        return row | {"gold": gold}

    def accepts(self, row: Row, file: BankFile) -> bool:
        gold = as_gold(row.get("gold"))
        if not gold or not self._is_ours_to_grade(row):
            return True
        question = label(row.get("question_id")), gold
        self._checked.add(question)
        try:
            readable(gold, self._grader or label(row.get("grader")).lower() or "auto")
        except UnreadableGold as fault:
            self._faults.setdefault(question, f"{file.place()}: {fault}")
            return False
        return True

    def compare(self, row: Row, gold: Gold, answer: str, correct: bool) -> None:
        """For a gold that is no number, and may be meant otherwise than it has been read."""
        if not self._is_ours_to_grade(row) and (self._grader or "format_version" not in row):
            return
        if gold in self._lists:
            entries = [as_number(label(entry)) or entry for entry in self._lists[gold]]
            self._several += "," in answer
            self._single.update([gold] if answer in entries else [])
        elif correct:
            self._right.add(gold)
        elif isinstance(gold, str) and len(answer) < len(gold) and answer in gold.casefold():
            around = re.split(rf"(?<![^\W_]){re.escape(answer)}(?![^\W_])", gold.casefold())
            if len(around) == 2:
                before, after = around
                mark = after[:2] if after.startswith((". ", ": ")) else after  # as in "B. Paris"
                self._framed[before, mark][gold] = answer

    def conclude(self, notes: Notes) -> None:
        if self._faults:
            example = next(iter(self._faults.values()))
            require_mostly_readable(len(self._faults), len(self._checked), example)
            notes.add(f"{len(self._faults):,} questions are left out for their golds. {example}")
        if self._single.total() > self._several:
            entries = self._lists[next(iter(self._single))]
            raise InputError(
                f"A gold such as {entries[:10]} is read as one answer, but more replies give one "
                f"of its entries than give several. {both_spellings(entries)}"
            )
        framed = max(self._framed.values(), key=len, default={})
        if len(framed) >= _ENOUGH * (1 + len(self._right)):
            gold, answer = next(iter(framed.items()))
            raise InputError(
                f"{len(framed):,} golds differ from a reply's answer by the same characters around "
                f"it, as {gold[:60]!r} does from {answer[:40]!r}. Take those out of the golds, or "
                "give `grader` a function of yours."
            )

    def _is_ours_to_grade(self, row: Row) -> bool:
        if self._grader:
            return self._grader in GRADERS
        return not label(row.get("correct"))
