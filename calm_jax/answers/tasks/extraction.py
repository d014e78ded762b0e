"""Reads a number, an expression or a text out of a reply, without seeing the gold."""

import functools
import re
import unicodedata

from calm_jax.answers.tasks import equivalence
from calm_jax.answers.tasks.numbers import (
    LATEX_TEXT,
    WHOLE,
    as_number,
    as_quantity,
    first_number,
    last_number,
    offers_several,
    undressed,
    with_plain_thousands,
)
from calm_jax.answers.tasks.replies import Declared, read_reply
from calm_jax.answers.tasks.units import split_unit

YES_OR_NO = ("yes", "no", "true", "false")

_OPENS_WITH_NUMBER = re.compile(r"[^a-z\d]{0,8}(?:\d|\\[dt]?frac)|[a-z] ?= ?-?\d")
_MAY_CHANGE_THE_READING = re.compile(r"[:：?#<\[◁]")
_CONDITION = re.compile(
    r"\b(?:when|if|where|because|since|given)\b|(?:\b(?:for|at|with) |[,(] ?)[a-z]++ ?="
)
_BOLD_NUMBER = re.compile(r"\*\*([\\$€£-]{0,3}\d[\d.,]*+(?<!\.)[^*\d=]{0,40}+)\*\*(?![^=]{0,80}=)")
_EQUATION = re.compile(r"\b\d*+[a-z](?:\^\S++)? ?[-+][^=]*+=|[-+] ?\d*+[a-z] ?=|\b\d++[xyz] ?=")
_REASON = re.compile(r",? (?:because|since) .*", re.DOTALL)
_OPENS_WITH_YES_OR_NO = re.compile(
    r"\W*+(?:(?:so|thus|therefore|hence),? \W*+)?(yes|no|true|false)[*\"']*+"
    r"(?![,/ ]++(?:(?:or|and) )?(?:yes|no|true|false)\W*+(?:\n|$|it depends))"
    r"(?:[,.!;:\n]| ?[-–—(]|\s*+$| (?:because|since|as|it|the|this|that|they|he|she)\b)"
)
_ROUGHLY = re.compile(r"\A(?:approximately|approx\.|about|around|roughly) ")
_BEYOND_ARITHMETIC = re.compile(r"[√π]|sqrt|\\pi|\b(?:ln|log|exp|sin|cos|tan|e)\b|\A-?\d++\^")
_RELATION = re.compile(r"[=≈]|\\approx")
_TIME_OF_DAY = re.compile(r"\b0?(\d\d?)(?::00|(:\d\d))? ?([ap])\.?m$")
_ROUNDING = re.compile(r"\bto \d decimal places?")
_ROOT = re.compile(r"√(\d++|\w|\([^()]*+\))")
_NOT_PROSE = re.compile(
    r"\\(?:text|mbox|mathrm|begin|end) ?\{[^{}]*+\}|\\[a-zA-Z]++|sqrt|sin|cos|tan|log|exp"
)
# Three letters may be a product, unless they stand alone.
_PROSE = re.compile(r"[^\W\d_]{4}|(?<![^ \n])[^\W\d_]{3}(?: \w|\W?$)|[^\\]\$.")
_SYMBOL = re.compile(r"[\d\\^=<>+*/|√π∞]|\w ?- ?\w|\b[a-zA-Z]{1,2}_\S")
_DATE_OR_SCORE = re.compile(r"\d++(?:(?:-\d++)++|(?:[./]\d++){2,}+|:\d\d)")
_COMPOUND = re.compile(r"(?:[A-Z][a-z]?\d*+){2,}+")  # such as H2O, which is no product
_FORMULA = re.compile(r"\$\$?([^$]++)\$\$?|\\\((.+)\\\)|\\\[(.+)\\\]", re.DOTALL)


def find_number(text: str, or_expression: bool = False) -> str | None:
    """The number that `text` declares, or else its last one, in lowest terms.

    With `or_expression`, a box or a formula that holds more than a number is returned as it is.
    """
    steps, _, last = text.rpartition("#### ")
    last = last.strip()
    if WHOLE.fullmatch(last) and not _MAY_CHANGE_THE_READING.search(steps):
        return last  # the usual case, for which the rest would take twice as long
    text, declared = read_reply(with_plain_thousands(text))
    for said, boxed, *_ in _trusting_boxes(declared):
        if WHOLE.fullmatch(said):
            return said
        if boxed and offers_several(said):
            return None
        if boxed and (is_expression(said) or as_quantity(said)):
            plain = None if or_expression and "%" in said else as_quantity(said)
            return plain or (_spelling(said) if or_expression else None)
        if _is_beyond_arithmetic(outside_marks(said)):
            return _spelling(outside_marks(said)) if or_expression else None
        said = _ROUGHLY.sub("", undressed(said.lower())).replace("≈", "=")
        sentence = _CONDITION.split(said.partition(". ")[0], maxsplit=1)[0]
        if "=" in sentence and _EQUATION.search(sentence) and is_expression(sentence.strip("$.")):
            return None
        if _OPENS_WITH_NUMBER.match(said):
            is_list = " or " in sentence and sentence.count("=") > 1  # as in x = 2 or x = 3
            return None if is_list else first_number(sentence.rpartition("=")[2])
    text = _ROUNDING.sub("", text.lower()) if "decimal" in text else text.lower()
    bold = _BOLD_NUMBER.findall(text.rstrip().rpartition("\n")[2]) if "**" in text else ()
    return last_number(bold[0] if len(bold) == 1 else text)


def find_expression(text: str) -> str | None:
    """The mathematics that `text` declares, or else what Math-Verify finds in it."""
    text, declared = read_reply(with_plain_thousands(text))
    for said, boxed, *_ in _trusting_boxes(declared):
        if boxed and said:
            return _spelling(said)
        if _is_quantity(outside_marks(said)):
            return _spelling(outside_marks(said))
    whole = outside_marks(text)
    if _is_quantity(whole):
        return _spelling(whole)
    found = equivalence.extract(text) if whole else None
    return _spelling(_with_its_unit(found, text)) if found else None


def find_text(text: str) -> str | None:
    """What `text` declares, or else all of it, without regard to case, spacing and quotes."""
    answer = bare(LATEX_TEXT.sub(r"\1", final_answer(text)))
    return _TIME_OF_DAY.sub(r"\1\2 \3m", answer) or None


def find_yes_or_no(text: str) -> str | None:
    """The word with which the answer or its last sentence opens, whatever reasons follow."""
    answer = LATEX_TEXT.sub(r"\1", final_answer(text)).lower()
    for part in answer, re.split(r"\n|\. ", answer.rstrip(". "))[-1]:
        found = _OPENS_WITH_YES_OR_NO.match(part)
        if found:
            return found[1]
    return find_text(text)


def final_answer(text: str) -> str:
    """The last answer that `text` declares, or else all of it."""
    text, declared = read_reply(text)
    if not declared:
        return text.strip()
    if not any(one.boxed for one in declared):
        return _REASON.sub("", declared[0].text).strip()
    return next(
        one.text
        for one in _trusting_boxes(declared)
        if one.boxed or one.retracts or is_expression(outside_marks(one.text))
    )


@functools.lru_cache(2**16)
def canonical(answer: str) -> str | None:
    """One spelling for answers that are the same at a glance."""
    is_formula = "\\" in answer and is_expression(answer)
    return as_number(answer) or (_spelling(answer) if is_formula else bare(answer)) or None


def is_expression(text: str) -> bool:
    """Whether `text` is mathematics, with no words but those inside LaTeX's commands."""
    if _PROSE.search(_NOT_PROSE.sub("~", text)):
        return False
    is_name = _DATE_OR_SCORE.fullmatch(text) or _COMPOUND.fullmatch(text)
    return bool(_SYMBOL.search(LATEX_TEXT.sub(r"\1", text))) and not is_name


def bare(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).casefold().split()
    return " ".join(words).strip(" *`\"'“”$").removesuffix(".").strip(" *`\"'“”$")


def _is_beyond_arithmetic(text: str) -> bool:
    """Such as π/2 or 10^6. A sum that is not worked out, such as 47 + 38, is no answer."""
    if len(text) > equivalence.MAX_LENGTH or not _BEYOND_ARITHMETIC.search(text):
        return False
    return is_expression(text) and not as_quantity(text) and not _RELATION.search(text)


def _is_quantity(text: str) -> bool:
    return len(text) <= equivalence.MAX_LENGTH and is_expression(split_unit(text).value)


def _with_its_unit(found: str, text: str) -> str:
    """Math-Verify takes a number out of prose without the unit that ends its sentence."""
    _, number, after = text.rpartition(found)
    words = re.split(r"[,;\n]|\.(?: |$)", after[:60].lstrip("$*"), maxsplit=1)[0].rstrip("* ")
    unit = split_unit(number + words).unit if words else ""
    return number + words if unit and equivalence.unit_name(unit) else found


def _trusting_boxes(declared: list[Declared]) -> list[Declared]:
    if len(declared) > 1 and any(one.boxed for one in declared):
        return [one for one in declared if not one.in_passing]
    return declared


def _spelling(expression: str) -> str | None:
    if len(expression) > equivalence.MAX_LENGTH:
        return None
    if not expression.isascii():
        expression = _ROOT.sub(r"\\sqrt{\1}", expression).replace("°", r"^\circ")
    return ("%" not in expression and as_number(expression)) or " ".join(expression.split())


def outside_marks(text: str) -> str:
    text = text.strip(" \n*`").removesuffix(".").strip(" *`")
    whole = len(text) <= equivalence.MAX_LENGTH and _FORMULA.fullmatch(text)
    return whole[whole.lastindex or 0].strip() if whole else text
