r"""Writes a formula so that Math-Verify's parser reads all of it, and reads it exactly.

Left alone, that parser takes `I_1` for the imaginary unit, `\gamma` for Euler's constant and `x^T`
for a transpose. It drops primes, fails at `E_1`, adds up `3(2)`, and rounds decimals to six places.
"""

import re

_GREEK = (
    "alpha|beta|[gG]amma|[dD]elta|(?:var)?epsilon|zeta|eta|(?:var)?[tT]heta|kappa|[lL]ambda|mu|nu"
    "|[xX]i|pi|rho|[sS]igma|tau|(?:var)?[pP]hi|chi|[pP]si|[oO]mega"
)
_FUNCTIONS = "arcsin|arccos|arctan|sinh|cosh|tanh|sin|cos|tan|log|ln|exp|pi"
_STYLE = r"\\(?:text|textrm|mathrm|mbox|rm)"
_BRACED = r"\{(?:[^{}]|\{[^{}]*+\})*+\}"
_TOKEN = re.compile(
    rf"(?P<kept>\\(?:begin|end|text\w*+|mbox|operatorname|mathbb|d?dot|hat|bar|vec) ?{_BRACED}"
    r"|\\Gamma(?=\(|\\left)|\\pitchfork|\b(?:and|or|inf|infinity)\b|sqrt|[\d.]++ ?\\?%)"
    rf"|(?<![a-zA-Z])(?P<function>{_FUNCTIONS})(?![a-zA-Z])"
    rf"|(?P<letter>\\(?:{_GREEK})|[a-zA-Z])"
    rf"(?:_(?P<subscript>(?:{_STYLE})?{_BRACED}|\\[a-zA-Z]++|\w))?"
    r"(?P<primes>'++|\^\{(?: ?\\prime)++\}|\^\\prime)?"
    r"|(?P<mixed>(?<![\^_])\d++) ?(?P<fraction>\\[dt]?frac(?:\{\d++\}\{\d++\}| ?\d\d))"
    r"|(?P<digits>\d*+\.\d++|\d++(?=e-?\d))(?:[eE](?P<exponent>[-+]?\d++))?"
    r"|(?P<integer>\d++)\.?|\\[a-zA-Z]++"
)
_IMPLIED_PRODUCT = re.compile(r"((?<![\^_\d])\d++|\)) ?(?=(?:\\left)?\()")
_MISREAD = "E", "I", "T", "H", r"\gamma", r"\Gamma"
_UPRIGHT_LETTER = re.compile(rf"{_STYLE} ?\{{ ?([a-zA-Z]) ?\}}")
_DECORATION = re.compile(rf"{_STYLE}|[{{}} ]")
_SPACING = re.compile(r"(?<!\\)\\[,;: ]|\\q?quad|~")
_LAYOUT = re.compile(r"\\(?:left|right|text|mathrm|mbox)\b|\\!|(?<!\d) | (?!\d)|\$")


def for_parser(formula: str) -> str:
    formula = _UPRIGHT_LETTER.sub(r"{\1}", _SPACING.sub(" ", formula)).replace("−", "-")
    return _TOKEN.sub(_rewritten, _IMPLIED_PRODUCT.sub(r"\1\\cdot", formula))


def look_alike(first: str, second: str) -> bool:
    """Whether two formulas differ only in their layout, which needs no parser."""
    first, second = (_LAYOUT.sub("", _SPACING.sub(" ", text)) for text in (first, second))
    return first == second


def _rewritten(token: re.Match[str]) -> str:
    if token["function"]:
        return f"\\{token['function']}"
    if token["letter"]:
        return _variable(token)
    if token["mixed"]:
        return f"({token['mixed']}+{token['fraction']})"
    if token["digits"]:
        whole, _, decimals = token["digits"].partition(".")
        exponent = int(token["exponent"] or 0) - len(decimals)
        return rf"{{({whole}{decimals}\cdot10^{{{exponent}}})}}"
    return token["integer"] or token[0]


def _variable(token: re.Match[str]) -> str:
    letter, subscript, primes = token["letter"], token["subscript"] or "", token["primes"] or ""
    is_matrix_operation = letter in ("T", "H") and "matrix" in token.string
    if subscript or primes or (letter in _MISREAD and not is_matrix_operation):
        order = primes.count("'") + primes.count("prime")
        name = f"{letter}_{_DECORATION.sub('', subscript)}_{order}"
        return rf"\check{{{name.encode().hex()}}}"  # the parser takes an accent's text as it is
    if letter == "i" and not re.search(r"\\sum|\\prod", token.string):
        return " I"
    return f"{letter} " if letter.startswith("\\") else letter  # some tools strip the spaces
