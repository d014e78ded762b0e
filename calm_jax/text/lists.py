"""Lists that were saved as their text, as JSON, Python or NumPy writes them."""

import ast
import contextlib
import json
import re

from calm_jax._util.types import Json
from calm_jax.errors import InputError

_LONGEST = 2**22  # characters
_STRING = r"'(?:[^'\\]++|\\.)*+'" + r'|"(?:[^"\\]++|\\.)*+"'
_SCALAR = rf"{_STRING}|[-+]?[\d.][\d.e+-]*+|True|False|None|nan"
_ENTRY = re.compile(rf"(?:np\.\w++\(({_SCALAR})\)|(?:np\.)?({_SCALAR})_?)(?:\s*+,\s*+|\s++|$)")
_BRACKETED = re.compile(r"\[\s*+(.*)\]|array\(\[\s*+(.*)\](?:,\s*+dtype=[^()]*+)?\)", re.DOTALL)


def as_list(cell: Json) -> Json:
    """A list that was saved as its text is that list again. Any other cell stays as it is.

    >>> as_list("['a' 'b']"), as_list("[true, null]"), as_list("[x, y]")
    (['a', 'b'], [True, None], '[x, y]')
    """
    is_text = isinstance(cell, str) and len(cell) < _LONGEST
    bracketed = _BRACKETED.fullmatch(cell.strip()) if is_text else None
    if not bracketed:
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    try:
        entries = ast.literal_eval(_with_commas(bracketed[1] or bracketed[2] or "") or bracketed[0])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    if not isinstance(entries, list):
        return cell
    if ... in entries:
        raise InputError("NumPy has left entries out of a long list. Save it as JSON.")
    return entries


def _with_commas(content: str) -> str | None:
    """NumPy writes none, and Python would join its strings. None if the list is not flat."""
    entries, place = [], 0
    while place < len(content):
        entry = _ENTRY.match(content, place)
        if not entry:
            return None
        text = entry[1] or entry[2]
        entries.append("None" if text == "nan" else text)
        place = entry.end()
    return f"[{', '.join(entries)}]"
