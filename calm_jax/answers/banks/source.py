"""A file that is being read as a bank, with the options for it and what there is to say of it."""

import collections
import dataclasses

from calm_jax._util.paths import Path
from calm_jax.settings.scoring import BankReading


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(BankReading):
    keep_texts: bool = False  # for a verifier
    keep_rows: bool = False  # to write them out again


class Notes:
    """What a reader of the figures should know."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        # For each system, the questions that its files were meant to hold.
        self.asked: dict[str, set[str]] = collections.defaultdict(set)
        self._rows = collections.Counter[str]()  # of each remark
        self._first_places: dict[str, str] = {}

    def add(self, note: str) -> None:
        if note not in self._notes:  # a file may give one for each of its records
            self._notes.append(note)

    def remark(self, what: str, place: str, rows: int = 1) -> None:
        """`what` goes on from "3 rows are"."""
        self._rows[what] += rows
        self._first_places.setdefault(what, place)

    def all(self) -> list[str]:
        remarks = [
            f"{count:,} rows are {what}; the first is {self._first_places[what]}."
            if count > 1
            else f"A row is {what}: {self._first_places[what]}."
            for what, count in self._rows.items()
        ]
        return self._notes + remarks


@dataclasses.dataclass
class BankFile:
    path: Path
    system: str  # where the rows name none
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    notes: Notes = dataclasses.field(default_factory=Notes)
    folder: str = ""  # as much of its path as tells it from other folders of its name
    sampling: str = ""  # the settings that tell it from other runs of its model
    has_plain_golds: bool = False  # a user's, in a layout that gives lists no meaning
    line: int = 0  # of the record in hand, and 0 between records
    solved: int = 0  # questions whose repeats we grade, and which the file's own metric calls right
    disputed: int = 0  # of those, the ones at which we find no attempt right

    def place(self, line: int | None = None) -> str:
        return f"{self.path}, line {line or self.line}"

    def remark(self, what: str) -> None:
        self.notes.remark(what, self.place())
