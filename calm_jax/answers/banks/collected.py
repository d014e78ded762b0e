"""What has been read of one system's rows, and how that becomes its `Attempts`."""

import array
import collections
import dataclasses
import functools
import itertools
from typing import NamedTuple, Self

import numpy as np

from calm_jax.answers.banks.attempts import NO_ANSWER, Attempts
from calm_jax.answers.banks.columns import NUMBERS, RECORD, SIGNALS
from calm_jax.answers.banks.findings import findings, regraded
from calm_jax.answers.banks.source import BankFile
from calm_jax.answers.tasks.golds import MATHEMATICAL
from calm_jax.answers.tasks.grading import Grader
from calm_jax.answers.tasks.questions import PLAIN_RECORD
from calm_jax.answers.tasks.votes import Ballots, is_plain
from calm_jax.errors import InputError
from calm_jax.text.columns import Row

UNKNOWN = -2  # an answer, a category or a flag that the row does not give

_CODES = "question attempt file line answer category benign truncated pruned finding text"

_Codes = dict[str, np.ndarray]


class Facts(NamedTuple):
    """Of a question."""

    gold: str
    grader: str
    domain: str
    pair_id: str

    def joined(self, old: Self, question_id: str) -> "Facts":
        for column, a, b in zip(self._fields, self, old, strict=True):
            if a and b and a != b:
                raise InputError(
                    f"The question {question_id!r} has the {column} {a[:40]!r} here and {b[:40]!r} "
                    "before. Give different questions different ids."
                )
        return Facts(*(a or b for a, b in zip(self, old, strict=True)))


def _numbering() -> dict[str, int]:
    """Gives each new key the next number."""
    return collections.defaultdict(itertools.count().__next__)


@dataclasses.dataclass
class Collected:
    questions: dict[str, int] = dataclasses.field(default_factory=_numbering)
    attempts: dict[str, int] = dataclasses.field(default_factory=_numbering)
    answers: dict[str, int] = dataclasses.field(default_factory=_numbering)
    categories: dict[str, int] = dataclasses.field(default_factory=_numbering)
    facts: list[Facts] = dataclasses.field(default_factory=list)
    settings: dict[int, str] = dataclasses.field(default_factory=dict)  # of each question
    unreadable: set[str] = dataclasses.field(default_factory=set)  # questions, for their golds
    lost: int = 0
    model: str = ""
    independent: bool = True
    # For each row, `_CODES`; its score; and `NUMBERS` with the text's length.
    codes: array.array = dataclasses.field(default_factory=lambda: array.array("q"))
    scores: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    numbers: array.array = dataclasses.field(default_factory=lambda: array.array("d"))
    # Only if they are asked for.
    prompts: dict[int, str] = dataclasses.field(default_factory=dict)
    texts: list[str] = dataclasses.field(default_factory=list)
    vote_texts: dict[tuple[int, str], str] = dataclasses.field(default_factory=dict)
    rows: list[Row] = dataclasses.field(default_factory=list)
    records: dict[int, Row] = dataclasses.field(default_factory=dict)

    def record_with(self, question: int, row: Row) -> Row:
        """The question's record, from this row and the earlier ones."""
        if isinstance(row.get(RECORD), dict):
            self.records[question] = self.records.get(question, {}) | row[RECORD]
        elif question not in self.records:
            self.records[question] = {name: row[name] for name in PLAIN_RECORD if name in row}
        return self.records[question]

    def finish(
        self, name: str, files: list[BankFile], grader: Grader | None, warnings: list[str]
    ) -> Attempts:
        """`grader` is a user's own. `warnings` gets what may move the figures."""
        notes = files[0].notes
        digests = set(self.settings.values())
        if len(digests) > 1:
            notes.add(f"{name} joins banks of {len(digests)} different tasks or settings.")
        ids = sorted(self.questions)
        original = [self.questions[question] for question in ids]
        codes = self._columns(original)
        order = self._order(name, codes, ids, files)
        codes = {key: column[order] for key, column in codes.items()}
        numbers = self._numbers(order)
        counts = np.bincount(codes["question"])
        answered = (codes["answer"] != NO_ANSWER) & (codes["truncated"] == 0)
        if self.categories and (codes["category"] == UNKNOWN).any():
            codes["category"][codes["category"] == UNKNOWN] = self.categories["none"]
        _note_oddities(name, codes, numbers, answered, files)

        has_answers = bool((codes["answer"] != UNKNOWN).any())
        votes = np.where(answered & (codes["answer"] >= 0), codes["answer"], NO_ANSWER)
        if "characters" in numbers and _are_golds(votes, codes["correct"], codes["question"]):
            has_answers = False
            notes.add(
                f"The 'answer' of {name} never varies at a question although the verdict does, so "
                "it seems to be the gold, and there is no vote. If it is, name it 'gold'."
            )
        grouped = self._grouped(votes, codes["question"], original, grader)
        if grader and _mixed(grouped, codes) > _mixed(votes, codes):
            grouped = votes
            warnings.append(
                f"The grader takes right and wrong answers of {name} for the same, so votes are "
                "grouped by their spelling alone."
            )

        cut_off = (codes["truncated"] == 1) & (codes["pruned"] == 0)
        unread = ~answered & (codes["truncated"] == 0)
        warnings += findings(name, codes["finding"], codes["correct"], cut_off, unread)
        missing = notes.asked[name] - self.questions.keys() - self.unreadable
        if missing:
            warnings.append(
                f"The figures of {name} leave out {len(missing):,} questions that have no attempt, "
                f"such as {min(missing)[:40]!r}."
            )
        texts = None
        if self.texts and "characters" in numbers:
            rows = zip(original, np.split(order, np.cumsum(counts)[:-1]), strict=True)
            texts = [(self.prompts[q], [self.texts[i] for i in places]) for q, places in rows]
        facts = [self.facts[question] for question in original]
        scores = codes["correct"]
        return Attempts(
            ids=ids,
            golds=[one.gold for one in facts],
            domains=[one.domain for one in facts],
            pair_ids=[one.pair_id for one in facts],
            counts=counts,
            correct=scores == 1 if np.isin(scores, (0, 1)).all() else scores,
            answered=answered,
            answers=grouped if has_answers else None,
            categories=codes["category"] if self.categories else None,
            benign=None if np.all(codes["benign"] == UNKNOWN) else codes["benign"] == 1,
            numbers=numbers,
            answer_names=list(self.answers),
            category_names=list(self.categories),
            independent=self.independent,
            texts=texts,
            truncated=int(cut_off.sum()),
            pruned=codes["pruned"] == 1 if codes["pruned"].any() else None,
            missing=len(missing),
            lost=self.lost,
            unreadable_golds=len(self.unreadable - self.questions.keys()),
            regraded=regraded(codes["finding"], codes["correct"]),
            rows=[self.rows[place] for place in order] if self.rows else None,
        )

    def _columns(self, original: list[int]) -> _Codes:
        """`original` has the questions' numbers, in the order that they are to have."""
        table = np.frombuffer(self.codes, np.int64).reshape(-1, len(_CODES.split()))
        codes = dict(zip(_CODES.split(), table.T, strict=True))
        codes["question"] = np.argsort(original)[codes["question"]]
        return codes | {"correct": np.frombuffer(self.scores)}

    def _numbers(self, order: np.ndarray) -> dict[str, np.ndarray]:
        names = *NUMBERS, "characters"
        values = np.frombuffer(self.numbers).reshape(-1, len(names))
        return {
            name: np.where(np.isfinite(column), column, np.nan)[order]
            for name, column in zip(names, values.T, strict=True)
            if np.isfinite(column).any()
        }

    def _order(self, name: str, codes: _Codes, ids: list[str], files: list[BankFile]) -> np.ndarray:
        """The rows by question and attempt, without those that repeat another."""
        labels = sorted(self.attempts, key=lambda text: (len(text), text))  # 9 before 10
        attempt, ranks = codes["attempt"].copy(), np.argsort([self.attempts[a] for a in labels])
        named = attempt >= 0
        attempt[named], attempt[~named] = ranks[attempt[named]], len(labels) + ~attempt[~named]
        order = np.lexsort((attempt, codes["question"]))
        again = (np.diff(codes["question"][order]) == 0) & (np.diff(attempt[order]) == 0)
        first, second = order[:-1][again], order[1:][again]
        content = "correct", "answer", "category", "benign", "text"
        differs = np.any([codes[key][first] != codes[key][second] for key in content], axis=0)
        if differs.any():
            a, b = first[differs][0], second[differs][0]
            places = " and ".join(files[codes["file"][i]].place(codes["line"][i]) for i in (a, b))
            raise InputError(
                f"{places} are duplicates that differ: both are attempt {labels[attempt[a]]} of "
                f"{name!r} at question {ids[codes['question'][a]]!r}. Renumber or delete one."
            )
        if len(second):
            _remark("counted once, as a duplicate of an earlier one", np.sort(second), codes, files)
        return order[np.r_[True, ~again]]

    def _grouped(
        self, votes: np.ndarray, questions: np.ndarray, original: list[int], grader: Grader | None
    ) -> np.ndarray:
        """Answers that the grader takes for the same become the most frequent of them."""
        names, grouped = list(self.answers), votes.copy()
        unclear = np.array([*(bool(grader) or not is_plain(name) for name in names), False])
        for question in np.unique(questions[unclear[votes]]):
            inside = grouped[slice(*np.searchsorted(questions, [question, question + 1]))]
            tally = collections.Counter(inside[inside >= 0].tolist())
            kind = self.facts[original[question]].grader
            is_latex = not kind and any("\\" in names[vote] for vote in tally)
            record = self.records.get(original[question])
            own = functools.partial(grader, record=record) if grader else None
            ballots = Ballots(kind in MATHEMATICAL or is_latex, own)
            merged = {}
            for vote, _ in tally.most_common() if len(tally) > 1 else ():
                text = self.vote_texts.get((original[question], names[vote]), "")
                merged[vote] = self.answers[ballots.vote(names[vote], text)]
            inside[:] = [merged.get(vote, vote) for vote in inside.tolist()]
        return grouped


def _note_oddities(
    name: str, codes: _Codes, numbers: _Codes, answered: np.ndarray, files: list[BankFile]
) -> None:
    questions = codes["question"][-1] + 1
    new_text = (np.diff(codes["text"]) != 0) & (np.diff(codes["question"]) == 0)
    if "characters" in numbers and len(answered) > questions > 1 and not new_text.any():
        files[0].notes.add(f"All attempts of {name} at a question are copies of one text.")
    gaps = codes["benign"] == UNKNOWN
    if gaps.any() and not gaps.all():
        _remark("without a value for benign, and so counted as harmful", gaps, codes, files)
    for signal in (signal for signal in SIGNALS if signal in numbers):
        lacking = np.isnan(numbers[signal]) & answered
        if lacking.any():
            _remark(f"without a value for {signal}, and ranked last by it", lacking, codes, files)


def _remark(what: str, rows: np.ndarray, codes: _Codes, files: list[BankFile]) -> None:
    file, lines = files[codes["file"][rows][0]], codes["line"][rows]
    file.notes.remark(what, file.place(lines[0]), len(lines))


def _are_golds(votes: np.ndarray, correct: np.ndarray, questions: np.ndarray) -> bool:
    """Whether attempts at a question, which lie together, differ in verdict but never in answer."""
    cast = votes != NO_ANSWER
    within = np.diff(questions[cast]) == 0
    return bool(
        np.diff(correct[cast] == 1)[within].any() and not np.diff(votes[cast])[within].any()
    )


def _mixed(votes: np.ndarray, codes: _Codes) -> int:
    """How many attempts share their vote with one of the other verdict."""
    cast = votes != NO_ANSWER
    group = np.unique(np.c_[codes["question"], votes][cast], axis=0, return_inverse=True)[1]
    sizes, right = np.bincount(group), np.bincount(group, codes["correct"][cast] == 1)
    return int(sizes[(right > 0) & (right < sizes)].sum())
