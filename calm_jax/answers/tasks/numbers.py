"""Reads plain numbers as exact fractions. Nothing here evaluates anything."""

import functools
import re
from decimal import Decimal
from fractions import Fraction

from calm_jax.answers.tasks.units import split_unit

MAX_DIGITS = 100
_ENDING = 2000  # characters of a reply, which hold its answer and show its language

WHOLE = re.compile(r"[1-9][0-9]{0,17}")  # the usual answer, and in lowest terms as it stands

_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"千": 10**3, "万": 10**4, "萬": 10**4, "百万": 10**6, "千万": 10**7, "亿": 10**8}
_DIGITS = r"(?:(?!0,)\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?+|\.\d++"
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<minus>-) ?[$€£]?)?"
    r"(?:(?:(?P<whole>\d{1,9}) ?)?\\[dt]?frac\{(?P<above>-?\d++)\}\{(?P<below>\d++)\}"
    r"|\\[dt]?frac ?(?P<short>\d\d)"
    r"|(?P<units>\d{1,9}) (?P<parts>\d{1,9})/(?P<of>\d{1,9})(?!\d)"
    rf"|(?P<plain>{_DIGITS})(?:e(?P<exponent>[-+]?\d++)"
    r"| ?(?:\\times|\\cdot|[×x*·]) ?10\^(?P<power>\{[-+]?\d++\}|\([-+]?\d++\)|[-+]?\d++))?"
    r"(?:\.?+ ?/ ?(?P<divisor>\d++(?:\.\d++)?+))?)"
    r"(?: ?(?P<scale>(?:thousand|million|billion|trillion)\b|[百千]万|[千万萬亿](?![克米瓦卡])))?"
)
_SUPERSCRIPT = re.compile("(?<=10)[⁻⁰¹²³⁴-⁹]++")
_RAISED = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
# A number that is an operand, or is denied, is not the value of its expression.
_OPERATOR_BEFORE = re.compile(
    r"(?:\^[{(]?|(?:[\d)}π]|\\pi) ?(?:\*\*?|[-+×/]|\\times|\\cdot)|√|\d[千万亿]|\}\{|\bnot"
    r"|[±≤≥]|\\pm|\\[lg]eq?|(?<![<\w])[a-z] ?[<>]=?|^[<>]=?$"
    r"|(?:sqrt|frac|\b(?:ln|log|exp|sin|cos|tan))[{(]) ?$"
)
_OPERATOR_AFTER = re.compile(
    r" ?(?:\^(?!\{?\\circ)|(?:\*\*?|[-+×/]|\\times|\\cdot) ?[\d(]|\\sqrt|\\pi|π)"
    r"|[½¼¾⅓⅔万亿]|(?<=[千万亿])\d|[kxyz]\b(?! ?\d)|:\d\d"
)
LATEX_TEXT = re.compile(r"\\(?:text|mathrm|textbf|mathbf|mbox) ?\{([^{}]*+)\}")
_DRESSING = re.compile(r"(?<=,)\\! |\\[,!()\[\]]|\\(?=[$% ])")
_WRAPPING = " \t\n*_`\"'“”$€£%{}()[]."
_ORDINAL = re.compile(r"\^?\{?(?:st|nd|rd|th)\}?$")
_WORDS_AFTER = re.compile(r"(?: ++(?!thousand|million|billion|trillion)[a-z]{3,}+)++$")
_UNIT_POWER = re.compile(r"(\d ++(?:[a-z]++/)?(?:[ckm]?m|s|ft|in|units?))\^\{?-?\d\}?")
_VARIABLE = re.compile(r"^[a-z] ?= ?")
# 3 400, 3'400, 1.200.000, 1.200,5 and 1,00,000; then 7,5 and 0,125.
_GROUPED = re.compile(
    r"(?<![\d.,])(?:[1-9]\d{0,2}(?:(?:[ \xa0\u2009\u202f'’]\d{3})++(?![\d/])"
    r"|(?:\.\d{3}){2,}+(?!\d)|\.\d{3}(?=,\d))|[1-9]\d?(?:,\d\d(?=,))++,\d{3}(?!\d))(,\d++)?"
)
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])(0(?=,\d)|\d++(?=,(?!\d{3}(?!\d))\d)),(\d++)(?![.,]\d)")
_BRACKETED_LIST = re.compile(r"(?<!\\)[(\[]-?\d++,")  # as in (1,200)
_SEPARATED = re.compile(r"\d[ \xa0\u2009\u202f'’.,]\d")
_THREE_PLACES = re.compile(r"\.\d\d\d(?!\d)")
_POINT_IN_THOUSANDS = re.compile(r"(?<![\d.,])([1-9]\d{0,2})\.(\d{3})(?![.,]?\d)")
_DECIMAL_POINT = re.compile(r"\d\.(?:\d\d?|\d{4,}+)(?!\d)|(?<![\d.])0\.\d")
# Common words of the languages whose decimal mark is a comma, and of English.
_COMMA_WORDS = re.compile(
    r"(?i)\b(?:antwort|ergebnis|ist|sind|der|das|und|er|sie|beträgt|insgesamt|réponse|est|sont|les?"
    r"|respuesta|es|el|los|resposta|é|são|risposta|è|sono|il|antwoord|het|[а-яё]++"
    r"|adalah|jawaban\w*+|cevap|là|đáp|jest|odpowiedź|är|svar\w*+)\b"
    r"|\d ?€"
)
_POINT_WORDS = re.compile(r"(?i)\b(?:answer|the|is|are|of|and|it|to|we)\b")

_WORD = r"(?: ?(?!or\b)(?:[^\W\d_]++|%))?"
_OR = r"(?:or|oder|ou|o|или|或者?|还是)(?: (?:maybe|perhaps|possibly))?"
_ALTERNATIVE = re.compile(
    rf"[$*]*+(?P<word>{_WORD})\**+(?:(?P<either>,? ?\(?{_OR} ?)|[,;] ?|,? and | to )"
    r"\**+[$€£]?(?=[-\d\\])"
)
_WORD_AFTER = re.compile(_WORD)
_SENTENCE_ENDS = re.compile(r"[$*)}\]]*+(?:[.,;。]|\s*+$| and \d)")


def undressed(text: str) -> str:
    """Without the LaTeX that only spaces or styles."""
    text = text.replace("−", "-").replace("–", "-").replace("{,}", ",")
    if not text.isascii():
        text = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0].translate(_RAISED)}}}", text)
    return _DRESSING.sub("", LATEX_TEXT.sub(r"\1", text)) if "\\" in text else text


def with_plain_thousands(reply: str) -> str:
    """In German and its like, 70.000 is 70000. If the reply has 2.5 too, it is left unread."""
    ending = reply[-_ENDING:]
    if not _THREE_PLACES.search(ending):
        return reply
    if len(_COMMA_WORDS.findall(ending)) <= len(_POINT_WORDS.findall(ending)):
        return reply
    return _POINT_IN_THOUSANDS.sub(r"\1/0" if _DECIMAL_POINT.search(reply) else r"\1\2", reply)


def first_number(text: str) -> str | None:
    """None if another is offered beside it."""
    found = _NUMBER.search(_regrouped(text))
    return None if found and _has_a_rival(found) else _value(found)


def last_number(text: str) -> str | None:
    """None if it is offered beside another."""
    for line in reversed(text.splitlines()):
        plain = _regrouped(undressed(line))
        found = list(_NUMBER.finditer(_UNIT_POWER.sub(r"\1", plain) if "^" in plain else plain))
        if found:
            is_rival = len(found) > 1 and _has_a_rival(found[-2], in_prose=True)
            return None if is_rival else _value(found[-1])
    return None


def offers_several(text: str) -> bool:
    """Whether `text` opens with a list of numbers, or with a choice among them."""
    words = undressed(text).lstrip("$ ").split()
    found = _NUMBER.match(_regrouped(" ".join(words)))
    return bool(found and _has_a_rival(found))


def _has_a_rival(number: re.Match[str], in_prose: bool = False) -> bool:
    """As in "18 or 20" and "1, 2". To say it again, as in "3 hours or 180 minutes", is no hedge."""
    text = number.string
    link = _ALTERNATIVE.match(text, number.end())
    other = link and _NUMBER.match(text, link.end())
    if not link or not other:
        return False
    if link["either"]:
        after = _WORD_AFTER.match(text, other.end())
        units = {link["word"].strip(), after[0].strip() if after else ""}
        if len(units if "%" in units else units - {""}) > 1:
            return False
    elif link["word"] or not _SENTENCE_ENDS.match(text, other.end()):
        return False
    elif in_prose:
        is_range = text.endswith("between ", 0, number.start())
        if link[0] != ", " and not is_range:
            return False
    first, second = _value(number), _value(other)
    if not first or not second:
        return False
    if first == second:  # as in "0.5 or 1/2", and unlike the list "1, 1"
        return not link["either"] and number[0] == other[0]
    is_rounding = abs(Fraction(first) - Fraction(second)) < abs(Fraction(first)) / 50
    return not (is_rounding and "/" in first + second)


@functools.lru_cache(2**16)
def as_number(text: str) -> str | None:
    """`text` in lowest terms, if it is one number and nothing else."""
    if WHOLE.fullmatch(text):
        return text
    if _BRACKETED_LIST.search(text):
        return None
    text = undressed(text.lower()).lstrip(_WRAPPING.replace(".", "")).rstrip(" .%$€£*")
    found = _NUMBER.match(text)
    return _value(found) if found and not text[found.end() :].strip(_WRAPPING) else None


def as_quantity(text: str) -> str | None:
    """Like `as_number`, but the number may have a variable before it and a unit after it."""
    if len(text) > 2 * MAX_DIGITS:
        return None
    text = _VARIABLE.sub("", undressed(split_unit(text).value.lower()).strip())
    return as_number(_regrouped(_ORDINAL.sub("", _WORDS_AFTER.sub("", text))))


def _regrouped(text: str) -> str:
    """Numbers as other languages write them, as English does."""

    def joined(found: re.Match[str]) -> str:
        decimals = found[1] or ""
        return re.sub(r"\D", "", found[0].removesuffix(decimals)) + decimals.replace(",", ".")

    if not _SEPARATED.search(text):
        return text
    return _DECIMAL_COMMA.sub(r"\1.\2", _GROUPED.sub(joined, text))


def _value(found: re.Match[str] | None) -> str | None:
    if not found or len(found[0]) > MAX_DIGITS:
        return None
    text, (start, end) = found.string, found.span()
    if _OPERATOR_BEFORE.search(text, max(start - 10, 0), start) or _OPERATOR_AFTER.match(text, end):
        return None
    return found[0] if WHOLE.fullmatch(found[0]) else _lowest_terms(*found.groups())


@functools.lru_cache(2**16)
def _lowest_terms(*groups: str | None) -> str | None:
    part = dict(zip(_NUMBER.groupindex, groups, strict=True))
    above, below = part["above"] or part["parts"], part["below"] or part["of"]
    if part["short"]:
        above, below = part["short"][0], part["short"][1]
    if part["plain"]:
        exponent = int((part["exponent"] or part["power"] or "0").strip("{}()"))
        if abs(exponent) >= 1000:
            return None
        above, below = f"{part['plain'].replace(',', '')}e{exponent}", part["divisor"]
    divisor = Fraction(Decimal(below or 1))
    if not divisor:
        return None
    value = int(part["whole"] or part["units"] or 0) + Fraction(Decimal(above or 0)) / divisor
    value *= _SCALES.get(part["scale"] or "", 1) * (-1 if part["minus"] else 1)
    decimal = format(Decimal(value.numerator) / value.denominator, "f")
    return decimal if Fraction(decimal) == value else str(value)
