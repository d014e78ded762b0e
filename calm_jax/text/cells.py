"""A table's cells as text."""

import itertools
import unicodedata
from collections.abc import Iterable


def label(cell: object) -> str:
    """A cell as a name, so that 7, 7.0 and " 7" are one. A missing cell is empty."""
    if cell is None:
        return ""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell != cell else str(cell)


def identifier(cell: object) -> str:
    """A `label` that is the same however its accents were composed."""
    return unicodedata.normalize("NFC", label(cell))


def listed(names: Iterable[object], most: int = 20) -> str:
    return ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, most)) or "none"
