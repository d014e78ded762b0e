"""A cell's figures, all of which are scored from its banks as `calm score` does it."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.columns import DEADLINE, TRUNCATED, is_pruned
from calm_jax.answers.stats.figures import Figures, ScoreSettings
from calm_jax.answers.stats.intervals import Estimate
from calm_jax.sample.bank import FALLBACK_SHARE, stored_rows
from calm_jax.study.cell import BANK, TUNING_BANK, score_bank
from calm_jax.study.run import StudyFolder
from calm_jax.study.settings import Cell


class Shortfalls(NamedTuple):
    """What a cell's figures rest on, as means over its attempts."""

    cut_off_share: float = 0.0  # by the limit of tokens. The deadline is part of the budget
    unread_share: float = 0.0
    fallback_share: float = 0.0  # of the blocks
    pruned_share: float = 0.0

    @classmethod
    def read(cls, bank: Path) -> Self:
        table = []
        for row in stored_rows(bank):
            is_cut_off = row["stop_reason"] == "length"
            is_unread = row["answer"] is None and row["stop_reason"] not in TRUNCATED
            table.append([is_cut_off, is_unread, row.get(FALLBACK_SHARE, 0), is_pruned(row)])
        return cls(*np.mean(table, 0).tolist())


@dataclasses.dataclass(frozen=True)
class Outcome:
    """A cell, with figures if it is done."""

    number: int
    cell: Cell
    folder: Path
    record: JsonObject
    figures: Figures | None = None
    tuning: float = 0.0  # the accuracy that its selector delivered on the tuning questions
    shortfalls: Shortfalls = dataclasses.field(default=Shortfalls())

    @classmethod
    def read(cls, study: StudyFolder, number: int, cell: Cell) -> Self:
        folder, record = study.folder(cell), study.record(cell)
        if record["status"] != "done":
            return cls(number, cell, folder, record)
        rates = score_bank(folder / TUNING_BANK, ScoreSettings(k=[1])).tree["delivered_from_all"]
        tuning = rates.get(record["selector"], rates["first"]).value
        figures = score_bank(folder / BANK, ScoreSettings(tolerance=cell.settings.tolerance))
        return cls(number, cell, folder, record, figures, tuning, Shortfalls.read(folder / BANK))

    @property
    def is_unfinished(self) -> bool:
        return self.record["status"] in ("pending", "failed")

    @property
    def tree(self) -> JsonObject:
        return self.figures.tree if self.figures else {}

    @property
    def delivered(self) -> Estimate:
        return self.tree["delivered_from_all"]["returned"]

    @property
    def tokens(self) -> float:
        """Of all attempts that counted, the pruned ones included."""
        return self.tree["cost"]["tokens"].value * self.tree["attempts"]

    def cut_short(self) -> set[str]:
        """The questions at which under half of the first batch ended in time."""
        slots = self.record["slots"]
        ended = collections.Counter[str]()
        for row in stored_rows(self.folder / BANK):
            ended[row["question_id"]] += row["attempt"] < slots and row["stop_reason"] != DEADLINE
        return {question for question, count in ended.items() if 2 * count < slots}

    def binding_cap(self) -> str | None:
        """The key that kept a cell with a deadline from using its time or its memory."""
        assert self.figures
        cell = self.cell
        if np.median(self.figures.attempts.counts) >= cell.most_attempts:
            return "max_attempts"
        is_full = self.record["slots"] >= (cell.procedure.batch_size or cell.settings.batch_size)
        return "batch_size" if is_full else None

    def summary(self) -> JsonObject:
        """A figure of a cell that is not done is None, and never 0."""
        tree = self.tree
        done = bool(self.figures)
        record = {key: value for key, value in self.record.items() if key != "format_version"}
        return {
            "name": self.cell.name,
            **self.cell.labels,
            "feasible": done,
            "reason": None,
            "selector": None,
            **record,
            **{key: tree.get(key) for key in ("peak_bytes", "seconds", "accuracy", "latency")},
            "delivered_accuracy": self.delivered if done else None,
            "tuning_accuracy": self.tuning if done else None,
            "attempts_per_question": tree["attempts"] / tree["questions"] if done else None,
            **{key: share if done else None for key, share in self.shortfalls._asdict().items()},
            "bank": str(self.folder / BANK) if done else None,
            "tuning_bank": str(self.folder / TUNING_BANK) if done else None,
            **({"scores": tree} if done else {}),
        }


def cut_off_share(rivals: Sequence[Outcome]) -> float:
    """Over all attempts of these cells, which are done."""
    shares = [rival.shortfalls.cut_off_share for rival in rivals]
    return float(np.average(shares, weights=[rival.tree["attempts"] for rival in rivals]))


def is_mostly_cut_off(best: Outcome, rivals: Sequence[Outcome]) -> bool:
    """The ranking then tells only which cell writes the shortest answers. `best` is a rival too."""
    return max(best.shortfalls.cut_off_share, cut_off_share(rivals)) > 0.5
