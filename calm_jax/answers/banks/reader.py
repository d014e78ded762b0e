"""Reads and grades banks."""

import collections
import dataclasses
import functools
from collections.abc import Container, Iterable
from math import nan
from typing import NamedTuple

from calm_jax._util.paths import Path, PathLike
from calm_jax._util.types import Json
from calm_jax.answers.banks.attempts import NO_ANSWER, Attempts
from calm_jax.answers.banks.collected import UNKNOWN, Collected, Facts
from calm_jax.answers.banks.columns import (
    LOST,
    NO_ATTEMPT,
    NUMBERS,
    is_cut_off,
    is_pruned,
    number,
    truth,
    verdict_in,
)
from calm_jax.answers.banks.files import default_names, find_banks, folder_names, is_graded
from calm_jax.answers.banks.foreign.inspect_logs import tell_apart
from calm_jax.answers.banks.gold_check import GoldCheck
from calm_jax.answers.banks.layouts import attempt_rows
from calm_jax.answers.banks.source import BankFile, Notes, ReadOptions
from calm_jax.answers.banks.verdicts import RowGrader
from calm_jax.answers.banks.writer import is_unfinished, questions_of, require_sound
from calm_jax.answers.tasks.golds import GRADERS, Gold, as_gold, golds, readable
from calm_jax.answers.tasks.numbers import as_number
from calm_jax.errors import InputError
from calm_jax.text.cells import identifier, label
from calm_jax.text.columns import Row

_PLACES = {column: place for place, column in enumerate(NUMBERS)}
_OF_QUESTIONS = "question_id", "gold", "domain", "pair_id", "model", "settings"
_NO_NUMBERS = [nan] * (len(NUMBERS) + 1)


class Banks(NamedTuple):
    """Each system's attempts, and what a reader should know about the files."""

    systems: dict[str, Attempts]
    notes: list[str]
    files: list[Path]  # that gave attempts


def read_banks(paths: Iterable[PathLike], options: ReadOptions | None = None) -> Banks:
    """Joins files, folders and globs."""
    options = options or ReadOptions()
    notes = Notes()
    files, graded = _bank_files(find_banks(paths, options, notes), options, notes)
    tell_apart(files)
    reader = _RowReader(options)
    used = [file.path for file in files]
    for index, file in enumerate(files):
        reader.read(index, file)
    originals = {(name, one) for name, system in reader.systems.items() for one in system.questions}
    for index, file in enumerate(graded, len(files)):
        if reader.read(index, file, without=originals):
            used.append(file.path)
    files += graded
    reader.golds.conclude(notes)
    for name in [name for name, system in reader.systems.items() if not system.codes]:
        notes.add(f"{name} has no attempt that can be scored.")
        del reader.systems[name]
    if not reader.systems:
        raise InputError(" ".join(notes.all()) or "Give a bank.")
    own_grader = None if options.grader in GRADERS else reader.grade.grader
    systems, warnings = {}, list[str]()
    for name in list(reader.systems):
        systems[name] = reader.systems.pop(name).finish(name, files, own_grader, warnings)
    return Banks(systems, notes.all() + warnings, used)


def _bank_files(
    paths: list[Path], options: ReadOptions, notes: Notes
) -> tuple[list[BankFile], list[BankFile]]:
    """The original banks, and those that `calm score` has written, which have our own layout."""
    graded = [path for path in paths if is_graded(path)]
    others = [path for path in paths if path not in graded]
    named = zip(others, default_names(others), folder_names(others), strict=True)
    files = [BankFile(path, name, options, notes, folder) for path, name, folder in named]
    if files:
        options = dataclasses.replace(options, columns=None, golds=None, encoding="utf-8")
    return files, [BankFile(path, path.stem, options, notes) for path in graded]


class _RowReader:
    """It keeps a few numbers for each row, and not the text."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self.grade = RowGrader(options.grader, options.relative_tolerance)
        self.golds = GoldCheck(options.grader)
        self.systems: dict[str, Collected] = collections.defaultdict(Collected)
        self.has_own_grader = bool(options.grader) and options.grader not in GRADERS
        self.spellings: dict[str, str] = {}
        self.last_cells: tuple[Json, ...] = ()
        self.names: set[str] = set()  # of the systems in the file in hand

    def read(self, index: int, file: BankFile, without: Container[tuple[str, str]] = ()) -> int:
        """Returns how many rows it took. `without` has systems' questions to pass over."""
        require_sound(file.path)
        if is_unfinished(file.path):
            file.notes.add(f"{file.path} is unfinished, so the figures may leave out questions.")
        self.grade.unfounded, self.last_cells = 0, ()
        self.blanks, self.has_wrong = 0, False
        self.names.clear()
        taken = repeated = 0
        try:
            for row in attempt_rows(file):
                if without and _names(row, file) in without:
                    repeated += 1
                else:
                    self._add(row, file, index)
                    taken += 1
        except InputError as error:
            raise (InputError(f"{file.place()}: {error}") if file.line else error) from None
        if repeated:
            file.notes.add(
                f"{file.path} repeats {repeated:,} attempts of the banks beside it, which count "
                "once. For its own verdicts, score it alone."
            )
        elif not taken:  # such as a shard with no questions
            file.notes.add(f"{file.path} holds no attempts.")
        asked, left_out = questions_of(file.path)
        for name in self.names:
            file.notes.asked[name].update(asked)
            self.systems[name].unreadable.update(left_out)
        self._require_sound_verdicts(file)
        return taken

    def _require_sound_verdicts(self, file: BankFile) -> None:
        if self.blanks and not self.has_wrong:
            raise InputError(
                f"{file.path} has no wrong verdict and {self.blanks:,} empty ones, which may mean "
                "wrong or not graded. Write false in them, or delete their rows."
            )
        if 2 * file.disputed > file.solved:
            raise InputError(
                f"{file.path} calls {file.solved:,} questions right, and at {file.disputed:,} of "
                "them our grader accepts no attempt. Give a `grader` that suits the task."
            )
        if self.grade.unfounded > 0:
            raise InputError(
                f"In {file.path}, 'answer' matches the gold where the text does not, so it seems "
                "to be the data set's and not the model's. Rename it, or give `grader=auto`."
            )

    def _question(self, name: Json, *cells: Json) -> tuple[Collected, int, Gold]:
        """The system, the question's number in it, and the gold."""
        question_id, gold, domain, pair_id, model, settings = cells
        name = identifier(name)
        question_id = identifier(question_id)
        if not name or not question_id:
            raise InputError(f"The row has no system or no question_id. Fill it in. {NO_ATTEMPT}")
        self.names.add(name)
        system, gold = self.systems[name], as_gold(gold)
        question = system.questions[question_id]
        model = identifier(model)
        if model and system.model not in ("", model):
            raise InputError(
                f"The system {name[:40]!r} has the model {model[:40]!r} here and "
                f"{system.model[:40]!r} before. If 'model' names the systems, rename 'system'."
            )
        system.model = system.model or model
        digest = label(settings)
        if digest and system.settings.setdefault(question, digest) != digest:
            raise InputError(
                f"The attempts of {name!r} at {question_id!r} were drawn with different settings. "
                "Score the banks apart, or give each system a name of its own."
            )
        facts = Facts(
            *_short_gold(gold, self.options.grader), self._tag(domain), identifier(pair_id)
        )
        if question == len(system.facts):
            system.facts.append(facts)
        elif facts != system.facts[question]:
            system.facts[question] = facts.joined(system.facts[question], question_id)
        return system, question, gold

    def _add(self, row: Row, file: BankFile, index: int) -> None:
        if file.has_plain_golds and type(row.get("gold")) is list:
            row = self.golds.with_one_answer(row)
        get = row.get
        if _lacks_its_verdict(row, self.options.grader):
            file.remark("without a verdict, and left out")
            self.blanks += 1
            row = row | {LOST: True}
        if LOST in row:
            name, question_id = _names(row, file)
            file.notes.asked[name].add(question_id)
            self.systems[name].lost += 1
            return
        cells = get("system", file.system), *map(get, _OF_QUESTIONS)
        if cells != self.last_cells:  # a question's attempts mostly follow each other
            if not self.golds.accepts(row, file):
                name, question_id = _names(row, file)
                self.systems[name].unreadable.add(question_id)
                return
            self.last_cells, self.last_question = cells, self._question(*cells)
            _, kind = _short_gold(self.last_question[2], self.options.grader)
            self.is_number = kind == "number"
        system, question, gold = self.last_question
        text = label(get("text"))
        if "answer" in row and type(row["answer"]) in (list, dict):
            raise InputError("answer is a list. If it is the gold, give `columns` gold=answer.")
        record = system.record_with(question, row) if self.has_own_grader else row
        answer, correct, finding = self.grade(row, text, gold, record)
        if correct and self.options.pass_mark:
            correct = correct >= self.options.pass_mark
        if answer and not self.is_number:
            self.golds.compare(row, gold, answer, bool(correct))
        truncated = is_cut_off(row)
        if truncated and correct:
            file.remark("truncated, and so counted as wrong despite the verdict")
        elif correct and answer == "":
            file.remark("correct without an answer, and so out of the selectors' reach")
        if isinstance(correct, float):
            file.remark("scored between 0 and 1")
        self.has_wrong = self.has_wrong or correct != 1
        attempt = label(get("attempt"))
        category = self._tag(row["category"]) if "category" in row else ""
        benign = truth(row["benign"], "benign") if "benign" in row else None
        pruned = is_pruned(row)
        if pruned or ("independent" in row and truth(row["independent"], "independent") is False):
            system.independent = False
        system.codes.fromlist(
            [
                question,
                system.attempts[attempt] if attempt else ~len(system.codes),
                index,
                file.line,
                UNKNOWN if answer is None else system.answers[answer] if answer else NO_ANSWER,
                system.categories[category] if category else UNKNOWN,
                UNKNOWN if benign is None else benign,
                truncated,
                pruned,
                finding,
                hash(text),
            ]
        )
        system.scores.append(0 if truncated else correct or 0)
        system.numbers.fromlist(_numbers(row, text))
        if self.has_own_grader and answer:
            system.vote_texts.setdefault((question, answer), text)
        if self.options.keep_texts:
            system.prompts.setdefault(question, label(get("question")))
            system.texts.append(text)
        if self.options.keep_rows:
            system.rows.append(row)

    def _tag(self, cell: object) -> str:
        """Tags that differ only in letter case are one, under the first spelling."""
        if cell is None:
            return ""
        tag = identifier(cell)
        return self.spellings.setdefault(tag.casefold(), tag)


def _numbers(row: Row, text: str) -> list[float]:
    """`NUMBERS`, and then the text's length."""
    numbers = _NO_NUMBERS.copy()
    if "text" in row:
        numbers[-1] = len(text)
    for column in row.keys() & _PLACES:
        cell = row[column]
        numbers[_PLACES[column]] = cell if type(cell) is float else number(cell, column)
    return numbers


def _lacks_its_verdict(row: Row, grader: str | None) -> bool:
    """Its cell is empty, and there is nothing to grade in its place."""
    if grader or "correct" not in row or verdict_in(row["correct"]) is not None:
        return False
    return not (as_gold(row.get("gold")) and row.keys() & {"text", "answer"})


def _names(row: Row, file: BankFile) -> tuple[str, str]:
    return identifier(row.get("system", file.system)), identifier(row.get("question_id"))


@functools.lru_cache(2**16)
def _short_gold(gold: Gold, grader: str | None) -> tuple[str, str]:
    """The answer that the gold gives, and its grader."""
    value = as_number(gold) if isinstance(gold, str) else None
    if value and grader != "exact":
        return value, "number"
    try:
        kinds = readable(gold, grader if grader in GRADERS else "auto")
    except InputError:  # as for no gold. Grading a row will say so, if it is needed.
        return " or ".join(golds(gold)), ""
    return " or ".join(text for _, text in kinds), min((k for k, _ in kinds), key=GRADERS.index)
