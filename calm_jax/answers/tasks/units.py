"""Parts a value from the unit that follows it."""

import re
from typing import NamedTuple

_POWER = r"(?:\^(?:-?\d|\{-?\d++\})|[²³])?+"
_SPACE = r"(?:[ ~]|\\[,;:! ]|\\quad)*+"
_TEXT = r"\\(?:text|textrm|mathrm|mbox) ?\{(?:\^-?\d|\^\{-?\d++\}|[^{}\d])++\}"
_NAMED = rf"(?:\\mu{_SPACE})?{_TEXT}(?:\\Omega)?{_POWER}"
_DEGREE = rf"(?:\^\{{?\\circ\}}?|°|\\degree)(?:{_SPACE}[CF]\b)?"
_FACTOR = rf"(?:{_NAMED}|{_DEGREE}|\\?%|\\[dt]?frac\{{{_NAMED}\}}\{{{_NAMED}\}})"
_IN_LATEX = re.compile(rf"(?<![_^]){_SPACE}{_FACTOR}(?:{_SPACE}(?:/|\\cdot)?{_SPACE}{_FACTOR})*+$")

# Outside \text, a letter is a variable unless it stands apart from a plain number.
_SYMBOL = (
    r"(?:[kcmnµμ][mgs]|m[lL]|[kMG]?(?:Hz|Pa|eV)|[kMmµμ][JNWVA]"
    r"|mol|min|mph|ft|in|yd|mi|lbs?|oz|hrs?)"
)
_LETTER = "[mgshlLNJKVWA]"
_WORD = r"(?:(?:square|cubic|sq\.?) )?(?!(?:sin|cos|tan|cot|csc|log|exp|sqrt)\b)[A-Za-z][a-z]{2,}+"
_PLAIN = rf"(?:{_WORD}|(?:sq\.? )?{_SYMBOL}|{_LETTER}){_POWER}"
_IN_WORDS = re.compile(
    rf"(?<=\d)(?: ?(?i:[ap]\.?m\.?)|(?: {_PLAIN}|{_SYMBOL}{_POWER})(?:(?:/| per ){_PLAIN})*+)$"
)
_PLAIN_NUMBER = re.compile(r"(?:[a-zA-Z] ?= ?)?[-−$\\]*+\d[\d.,:/e-]*+")
_OF_THE_VALUE = re.compile(r"^[ei]$|\b(?:or|not|pi|hundred|thousand|[mb]illion|trillion|dozen)\b")
_WHOLLY_TEXT = re.compile(r"\\(?:text|textbf|mbox) ?\{([^{}]*+)\}")
_RESPELT = {
    r"\^\{?\\circ\}?|\\degree|\bdeg(?:rees?)?\b": "°",
    r"\\[dt]?frac\{(.*)\}\{": r"\1/",
    r"\\mu ?": "µ",
    r"\\Omega": "Ω",
    r"\\cdot|\\quad|\\[,;:! ]|~": " ",
    r"\\(?:text|textrm|mathrm|mbox) ?|[{}\\.]": "",
    r"\bper ?cent\b": "%",
    r"(?i:° *(?:c|celsius)\b)": "°C",
    r"(?i:° *(?:f|fahrenheit)\b)": "°F",
}


class Quantity(NamedTuple):
    value: str
    unit: str = ""


def split_unit(text: str) -> Quantity:
    r"""
    >>> split_unit(r"9.8\,\mathrm{m/s^2}")
    Quantity(value='9.8', unit='m/s^2')
    >>> split_unit(r"\frac{5}{2}m").unit
    ''
    """
    wrapped = _WHOLLY_TEXT.fullmatch(text)
    inner = wrapped[1].strip() if wrapped else text
    found = _IN_LATEX.search(inner)
    if not found:
        found = _IN_WORDS.search(inner)
        if not found or not _PLAIN_NUMBER.fullmatch(inner, 0, found.start()):
            return Quantity(text)
    unit = _spelling(found[0])
    # Each entry of a list may have the unit.
    value = inner[: found.start()].replace(found[0] + ",", ",").strip()
    if not value or value[-1] in "+-=/" or _OF_THE_VALUE.search(unit):
        return Quantity(text)
    return Quantity(value, unit)


def _spelling(unit: str) -> str:
    for pattern, replacement in _RESPELT.items():
        unit = re.sub(pattern, replacement, unit)
    unit = " ".join(unit.split())
    is_a_word = len(unit) > 3 and unit.isalpha() and unit.istitle()
    return unit.lower() if is_a_word or unit in ("AM", "PM") else unit
