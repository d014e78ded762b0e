"""Appends attempts to a bank, so that a run that is killed loses none that it had finished."""

import contextlib
import datetime
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from calm_jax._store.digests import json_digest
from calm_jax._store.locks import exclusive
from calm_jax._store.manifests import Manifest
from calm_jax._store.migrations.banks import dated, tells_when_finished
from calm_jax._store.storage import make_folder, naming, require_ours
from calm_jax._util.paths import Path, PathLike, as_path, is_file, is_folder, is_remote, stamp
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.columns import (
    FORMAT_VERSION,
    PRUNED,
    RECORD,
    SIGNALS,
    STOP_REASONS,
    check_version,
)
from calm_jax.answers.tasks.golds import as_gold
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.errors import InputError
from calm_jax.text.columns import Row

_ROW_START = b'{"format_version":'


def attempt_row(
    system: str,
    task: Task,
    question: Question,
    attempt: int,
    *,
    text: str,
    tokens: Sequence[int] | int,
    seed: int,
    stop_reason: str,
    seconds: float,
    **signals: float,
) -> Row:
    """A graded row. `signals` have the names of a bank's columns, such as log_probability."""
    if stop_reason not in (*STOP_REASONS, PRUNED) or not signals.keys() <= set(SIGNALS):
        raise ValueError(f"Expected one of {STOP_REASONS}, and signals among {SIGNALS}.")
    is_unfinished = stop_reason in ("length", PRUNED)
    answer, correct = (None, False) if is_unfinished else task.grade(question, text)
    tags = {name: getattr(question, name) for name in ("category", "domain", "pair_id")}
    return {
        "system": system,
        "question_id": question.id,
        "attempt": int(attempt),
        "question": question.text,
        "gold": question.gold,
        **{name: tag for name, tag in tags.items() if tag},
        "text": text,
        "answer": answer,
        "correct": correct,
        "tokens": tokens if isinstance(tokens, int) else [int(token) for token in tokens],
        "seed": int(seed),
        "stop_reason": stop_reason,
        "seconds": float(seconds),
        **{name: float(x) if math.isfinite(x) else None for name, x in signals.items()},
    }


class BankWriter:
    """`done` has the (system, question_id, attempt) of every row in the file."""

    def __init__(
        self, file: IO[bytes], fingerprint: str, stored: "_Stored", questions: Iterable[Question]
    ) -> None:
        self._file, self._fingerprint, self.done = file, fingerprint, stored.done
        self.truncated = stored.truncated  # of all its rows
        begun = {question_id for _, question_id, _ in self.done}
        self._unrecorded = {one.id: one for one in questions if one.record and one.id not in begun}

    def append(self, rows: Iterable[Row]) -> None:
        """The rows are on the disk when this returns."""
        rows = list(rows)
        keys = set(map(_key, rows))
        if len(keys) < len(rows) or keys & self.done:
            raise ValueError("An attempt would be in the bank twice.")
        marked = map(self._marked, rows)
        self._file.write(
            "".join(json.dumps(row, allow_nan=False) + "\n" for row in marked).encode()
        )
        self._file.flush()
        os.fsync(self._file.fileno())
        self.done |= keys
        self.truncated += sum(row.get("stop_reason") == "length" for row in rows)

    def _marked(self, row: Row) -> Row:
        """A record may be long, so only its question's first row has it."""
        question = self._unrecorded.pop(row["question_id"], None)
        record = {RECORD: question.whole_record()} if question else {}
        return {"format_version": FORMAT_VERSION, **row, **record, "settings": self._fingerprint}


def bank_path(out: PathLike) -> Path:
    path = as_path(out)
    if is_remote(path) or is_folder(path) or path.suffix != ".jsonl":
        raise InputError(f"A bank is appended to, so give `out` a local .jsonl file, not {path}.")
    return path


def _record(path: Path) -> Manifest:
    return Manifest(f"{path.name}.settings", FORMAT_VERSION)


def _recorded(path: Path) -> JsonObject:
    record = _record(path)
    return record.read(path.parent) if record.is_in(path.parent) else {}


def begun_in(out: PathLike) -> JsonObject:
    """The record of the bank at `out`, with its settings. It is empty unless the bank has rows."""
    path = bank_path(out)
    record = _record(path)
    if not record.is_in(path.parent) or next(_stored_rows(path), None) is None:
        return {}
    written = datetime.date.fromtimestamp(os.path.getmtime(path.with_name(record.name)))
    return dated(record.read(path.parent), written)


@contextlib.contextmanager
def write_bank(
    out: PathLike,
    settings: JsonObject,
    questions: Sequence[Question] = (),
    circumstances: JsonObject | None = None,
) -> Iterator[BankWriter]:
    """Opens a new bank, or one that was begun with the same `settings` and `questions`.

    `settings` is all that decides an attempt. Leave out the shard and the numbers of questions and
    attempts, so that shards can be scored together and a bank can grow. `circumstances` are
    kept beside them, and may differ between shards. Their "contents" may not change in one bank.
    """
    path = bank_path(out)
    settings = json.loads(json.dumps(dict(settings), sort_keys=True))
    fingerprint = json_digest(settings, 12)
    record = _record(path)
    make_folder(path.parent)
    content = {"settings": settings, **(circumstances or {})}
    with _alone_at(path):
        require_ours(path.with_name(record.name), '"format_version"', overwrite=False)
        require_sound(path)
        _require_same_contents(path, content)
        stored = _read_stored(path, settings, fingerprint, questions)
        record.write(path.parent, content)
        with naming(path), open(path, "a+b") as file:
            _cut_after_a_whole_line(file, stored.size)
            yield BankWriter(file, fingerprint, stored, questions)
        record.write(path.parent, content | {"bank": _size_and_sum(path)})


@contextlib.contextmanager
def _alone_at(path: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(exclusive(path.parent, f".{path.name}.lock"))
        except InputError:
            raise InputError(
                f"Another command is writing to {path}. Give each shard an `out` of its own."
            ) from None
        yield


class _Stored(NamedTuple):
    done: set[tuple[str, str, int]]
    truncated: int
    size: int  # of its whole rows


def _read_stored(
    path: Path, settings: JsonObject, fingerprint: str, questions: Iterable[Question]
) -> _Stored:
    """Refuses rows of other settings, or of questions that have changed."""
    asked = {question.id: question for question in questions}
    has_own_grader = ":" in str(settings.get("grader"))
    done, truncated, size = set(), 0, 0
    for row, end in _stored_rows(path):
        if row["settings"] != fingerprint:
            raise InputError(_other_settings(path, settings))
        question = asked.get(row["question_id"])
        if question and _has_changed(question, row, has_own_grader):
            raise InputError(
                f"The question {row['question_id']} has changed since {path} was begun. Choose "
                "another `out`."
            )
        done.add(_key(row))
        truncated += row.get("stop_reason") == "length"
        size = end
    return _Stored(done, truncated, size)


def _has_changed(question: Question, row: Row, has_own_grader: bool) -> bool:
    if has_own_grader and RECORD in row and row[RECORD] != question.whole_record():
        return True
    return (row.get("question"), as_gold(row.get("gold"))) != (question.text, question.gold)


def _cut_after_a_whole_line(file: IO[bytes], size: int) -> None:
    file.truncate(size)
    file.seek(max(size - 1, 0))
    if file.read(1) not in (b"", b"\n"):
        file.write(b"\n")


def require_sound(path: Path) -> None:
    """A finished bank may be edited. One that has changed without changing its size is damaged."""
    finished = is_file(path) and _recorded(path).get("bank")
    if finished and finished[0] == stamp(path)[0] and finished != _size_and_sum(path):
        raise InputError(
            f"{path} is damaged: it has changed since it was drawn. Restore it. If you edited it "
            f"on purpose, delete {_record(path).name}."
        )


def is_unfinished(path: Path) -> bool:
    content = _recorded(path)
    return tells_when_finished(content) and "bank" not in content


def questions_of(path: Path) -> tuple[list[str], list[str]]:
    """The ids that a bank was meant to hold, and those that were left out for their golds."""
    content = _recorded(path)
    return content.get("asked", []), content.get("left_out", [])


def _size_and_sum(path: Path) -> list[int]:
    size = checksum = 0
    with path.open("rb") as file:
        while part := file.read(2**22):
            size, checksum = size + len(part), zlib.crc32(part, checksum)
    return [size, checksum]


def _require_same_contents(path: Path, circumstances: JsonObject) -> None:
    now = circumstances.get("contents", {})
    for role, then in begun_in(path).get("contents", {}).items():
        if now.get(role, then) != then:
            raise InputError(
                f"The {role} has changed since {path} was begun. Restore it, or choose "
                "another `out`."
            )


def _key(row: Row) -> tuple[str, str, int]:
    return row["system"], row["question_id"], row["attempt"]


def _stored_rows(path: Path) -> Iterator[tuple[Row, int]]:
    """Each row, and where it ends. A last line that a kill has cut short is not a row."""
    if not is_file(path):
        return
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if line.isspace():
                continue
            try:
                row = json.loads(line)
                check_version(row["format_version"])
                hash((_key(row), row["settings"]))
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            except (ValueError, KeyError, TypeError, RecursionError):
                start = line.rstrip(b"\0")[: len(_ROW_START)]  # a power cut can leave zeros
                if not line.endswith(b"\n") and _ROW_START.startswith(start):
                    return
                raise InputError(
                    f"{path}, line {number} is not a row that calm-jax wrote. Mend it, or choose "
                    "another `out`."
                ) from None
            yield row, file.tell()


def _other_settings(path: Path, now: JsonObject) -> str:
    then = _recorded(path).get("settings", now)
    changes = "; ".join(
        f"{key} was {then.get(key)!r} and is {now.get(key)!r}"
        for key in sorted(then.keys() | now.keys())
        if then.get(key) != now.get(key)
    )
    detail = f" ({changes})" if changes else ""
    return f"{path} was begun with other settings{detail}. Restore them, or choose another `out`."
