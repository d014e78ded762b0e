"""Finds the answer in a model's text. Nothing here sees the gold, or evaluates anything.

Every pattern runs in time linear in the text, and expects it in lower case.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction

MAX_DIGITS = 100

_DIGITS = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?+|\.\d++"
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>-) ?[$€£]?)?"
    r"(?:(?:(?P<whole>\d{1,9}) ?)?\\[dt]?frac\{(?P<above>-?\d++)\}\{(?P<below>\d++)\}"
    r"|\\[dt]?frac(?P<short>\d\d)"
    r"|(?P<units>\d{1,9}) (?P<parts>\d{1,9})/(?P<of>\d{1,9})(?!\d)"
    rf"|(?P<plain>{_DIGITS})(?P<exponent>e[-+]?\d++)?(?: ?/ ?(?P<divisor>\d++(?:\.\d++)?+))?)"
    r"(?: (?P<scale>thousand|million|billion)\b)?"
)
_WHOLE = re.compile(r"[1-9][0-9]{0,17}")  # the usual answer, and in lowest terms as it stands
_SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9}
# A number that is an operand is not the value of its expression.
_OPERATOR_BEFORE = re.compile(r"(?:\^[{(]?|[\d)] ?(?:\*\*?|[-+×/]|\\times|\\cdot)|sqrt[{(]|√) ?$")
_OPERATOR_AFTER = re.compile(
    r" ?(?:\^(?!\{?\\circ)|(?:\*\*?|[-+×/]|\\times|\\cdot) ?[\d(]|\\sqrt|\\pi|π)"
)
_DRESSING = re.compile(r"\\(?:text|mathrm|textbf|mathbf)\b|\\[,!()\[\]]|\\(?=[$%])")
_WRAPPING = " \t\n*_`\"'“”$€£%{}()[]."

_NEW_QUESTION = re.compile(r"\n[ \t*#]{0,8}(?:question|q|problem|user|human)(?: ?\d{1,3})?\*{0,2}:")
_UNLABELLED_QUESTION = re.compile(r"\n[^\n\d]*+\d[^\n?]*+\?")
_HASHES = re.compile(r"####(?!#)(?! ?(?:step|\d{1,2}[.)] \w))[ \t]*+([^\n]*)")
_SAID = re.compile(r"answer(?: is\b:?|\*{0,2}:)\*{0,2}\s{0,4}(?=([^\n]{1,400}))")
_LETTER_A = re.compile(r"\na:[ \t]*+([^\n]*)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]{0,200}\}){0,200}+\}){0,400}+)\}")
_OPENS_WITH_NUMBER = re.compile(r"[^a-z\d]{0,8}(?:\d|\\[dt]?frac)|[a-z] ?= ?-?\d")
_LEADING_CHOICE = re.compile(
    r"[\s*(\[$]{0,8}(?:option |choice )?\(?([a-j])(?:[).:,\]*$\n]|\s*$| -)"
)
_MARKED_CHOICE = re.compile(r"\(([a-j])\)|\b(?:option|choice) ([a-j])\b")


def find_number(text: str) -> str | None:
    """The number that `text` declares, or else its last one, in lowest terms."""
    text, declared = _reply(text)
    for said in declared:
        if _OPENS_WITH_NUMBER.match(said := _undressed(said)):
            sentence = said.partition(". ")[0]
            return _value(_NUMBER.search(sentence.rpartition("=")[2]))
    for line in reversed(text.splitlines()):
        if found := list(_NUMBER.finditer(_undressed(line))):
            return _value(found[-1])
    return None


def find_choice(text: str) -> str | None:
    """The letter from A to J that `text` declares or opens with, or the only one that it marks."""
    text, declared = _reply(text)
    for said in (*declared, text):
        if found := _LEADING_CHOICE.match(_undressed(said).replace("{", "").replace("}", "")):
            return found[1].upper()
    marked = {first or second for first, second in _MARKED_CHOICE.findall(text)}
    return marked.pop().upper() if len(marked) == 1 else None


def find_text(text: str) -> str | None:
    """What `text` declares, or else all of it, without regard to case, spacing and quotes."""
    text, declared = _reply(text)
    return _bare(declared[0] if declared else text) or None


@functools.lru_cache(2**16)
def as_number(text: str) -> str | None:
    """`text` in lowest terms, if it is one number and nothing else."""
    if _WHOLE.fullmatch(text):
        return text
    text = _undressed(text.lower()).lstrip(_WRAPPING.replace(".", "")).rstrip(" .%$€£*")
    found = _NUMBER.match(text)
    return _value(found) if found and not text[found.end() :].strip(_WRAPPING) else None


@functools.lru_cache(2**16)
def canonical(answer: str) -> str | None:
    """One spelling for answers that should count as the same vote."""
    return as_number(answer) or _bare(answer.lower()) or None


def _bare(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(words).strip(" *`\"'“”$").removesuffix(".").strip(" *`\"'“”$")


def _undressed(text: str) -> str:
    text = text.replace("−", "-").replace("–", "-").replace("{,}", ",")
    return _DRESSING.sub("", text) if "\\" in text else text


def _reply(text: str) -> tuple[str, list[str]]:
    """The part that replies to the question asked, and what it declares, the last word first."""
    text = "\n" + text.lower().rpartition("</think>")[2].strip()
    if another := _NEW_QUESTION.search(text, 1):
        text = text[: another.start()]
    found = sorted(_declarations(text), key=re.Match.start)
    if len(found) > 1 and (another := _UNLABELLED_QUESTION.search(text, found[0].end())):
        text, found = text[: another.start()], [m for m in found if m.start() < another.start()]
    return text, [match[1] for match in reversed(found)]


def _declarations(text: str) -> Iterator[re.Match[str]]:
    if final := _HASHES.search(text):  # GSM8K's mark ends a solution
        text = text[: final.start()]
        yield final
    for pattern in _SAID, _LETTER_A, _BOXED:
        yield from pattern.finditer(text)


def _value(found: re.Match[str] | None) -> str | None:
    if not found or len(found[0]) > MAX_DIGITS or len(found["exponent"] or "") > 4:
        return None
    text, (start, end) = found.string, found.span()
    if _OPERATOR_BEFORE.search(text, max(start - 10, 0), start) or _OPERATOR_AFTER.match(text, end):
        return None
    return found[0] if _WHOLE.fullmatch(found[0]) else _lowest_terms(*found.groups())


@functools.lru_cache(2**16)
def _lowest_terms(*groups: str | None) -> str | None:
    part = dict(zip(_NUMBER.groupindex, groups, strict=True))
    above, below = part["above"] or part["parts"], part["below"] or part["of"]
    if short := part["short"]:
        above, below = short[0], short[1]
    if part["plain"]:
        above, below = part["plain"].replace(",", "") + (part["exponent"] or ""), part["divisor"]
    if not (divisor := Fraction(Decimal(below or 1))):
        return None
    value = int(part["whole"] or part["units"] or 0) + Fraction(Decimal(above or 0)) / divisor
    value *= _SCALES[part["scale"]] * (-1 if part["minus"] else 1)
    decimal = format(Decimal(value.numerator) / value.denominator, "f")
    return decimal if Fraction(decimal) == value else str(value)
