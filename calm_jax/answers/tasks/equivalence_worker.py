"""The process that runs Math-Verify. It answers each line of JSON on stdin with one on stdout."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import re
import resource
import signal
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import latex2sympy2_extended
import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig
from math_verify import grader
from sympy.core.evalf import PrecisionExhausted
from sympy.core.function import AppliedUndef
from sympy.functions.elementary.hyperbolic import HyperbolicFunction

if TYPE_CHECKING:
    import pint

SECONDS = 5  # of processor time, for one request
BYTES = 2**30

_LARGEST_EXPONENT = 10**5
_MOST_UNKNOWNS = 3  # of an equation that Math-Verify may solve, which soon takes seconds
_DIGITS = 30  # to which formulas are evaluated
_EXACT = 1e-25  # a share of the gold, as are the next three
_ROUNDED = 5e-6  # what a decimal with six digits may lack of an irrational number
_SHOWN = 0.05  # by which the two sides of "1/3 = 0.33" may differ
_CONVERTED = 1e-12  # what a conversion of units may lose
_NEGLIGIBLE_DIGITS = 400  # Math-Verify takes a difference below 10 to minus this for none

# By default, it would drop a last "m" as a unit, and take R for r.
_NORMALIZATION = dataclasses.replace(
    math_verify.LatexExtractionConfig().normalization_config, units=False
)
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_EXTRACTION = (
    math_verify.LatexExtractionConfig(normalization_config=_NORMALIZATION),
    math_verify.ExprExtractionConfig(),
)

Tree: TypeAlias = sympy.Basic | sympy.MatrixBase


def equivalent(answer: str, gold: str, tolerance: float, has_decimals: bool) -> bool | None:
    """None if the answer is too costly to evaluate."""
    if _normalized(answer) == _normalized(gold):
        return True
    ours, theirs = _parsed(answer), _parsed(gold)
    if ours is None or theirs is None:
        return False
    if _is_huge(ours) or _is_huge(theirs):
        return None
    ours, theirs = _without_names(ours, theirs)
    if grader.is_equation(ours) != grader.is_equation(theirs):
        return False  # Math-Verify would compare its right side
    if _is_equation_of_terms(ours) and _is_equation_of_terms(theirs):
        ratio = sympy.cancel(_terms(ours) / _terms(theirs))
        if ratio.is_number and ratio.is_finite and ratio != 0:
            return True
        if len(ours.free_symbols | theirs.free_symbols) > _MOST_UNKNOWNS:
            return False
    elif _is_number(ours) and _is_number(theirs):
        verdict = _are_near(ours, theirs, tolerance, has_decimals)
        if verdict is not None:
            return verdict
    elif _differ_at_a_point(ours, theirs):
        return False
    elif _cancel(ours, theirs):
        return True
    near = {
        entry: other
        for entry in _numbers_in(ours)
        for other in _numbers_in(theirs)
        if (tolerance or has_decimals) and entry not in _numbers_in(theirs)
        if _are_near(entry, other, tolerance, has_decimals)
    }
    return math_verify.verify(
        theirs,
        ours.xreplace(near),
        numeric_precision=_NEGLIGIBLE_DIGITS,
        allow_set_relation_comp=True,
        timeout_seconds=0,
    )


def same_quantity(answer: str, unit: str, gold: str, gold_unit: str, tolerance: float) -> bool:
    """For two units that are both known."""
    ours, theirs = _parsed(answer), _parsed(gold)
    if ours is None or theirs is None:
        return False
    trees = _without_names(ours, theirs)
    if not all(_is_number(tree) and not _is_huge(tree) for tree in trees):
        return False
    quantity = _registry().Quantity(float(trees[0]), _unit(unit))
    if not quantity.is_compatible_with(_unit(gold_unit)):
        return False
    expected = float(trees[1])
    error = abs(quantity.m_as(_unit(gold_unit)) - expected)
    return bool(error <= max(tolerance, _CONVERTED) * abs(expected))


def unit_name(unit: str) -> str | None:
    """One name for all spellings of a unit, or None if it is no physical one."""
    known = _unit(unit)
    return None if known is None else str(known)


def rough_value(formula: str) -> float | None:
    """A number that equal formulas share. None for a relation, a union and the like."""
    tree = _parsed(formula)
    if tree is None or _is_huge(tree):
        return None
    values = set()  # in any order, and each once, as in a set
    for entry in _entries(tree):
        value = _at_a_point(entry)
        if value is None:
            return None
        values.add(sum(map(float, value.as_real_imag())))
    return math.fsum(values)


def extract(text: str) -> str | None:
    found = math_verify.parse(text, _EXTRACTION, extraction_mode="first_match", parsing_timeout=0)
    return found[-1] if found and isinstance(found[-1], str) else None


@functools.lru_cache(2**12)
def _normalized(formula: str) -> str:
    return latex2sympy2_extended.normalize_latex(formula, _NORMALIZATION)


@functools.lru_cache(2**12)
def _parsed(formula: str) -> Tree | None:
    try:
        tree = latex2sympy2_extended.latex2sympy(
            _normalized(formula),
            is_real=True,
            normalization_config=None,
            conversion_config=_CONVERSION,
        )
    except Exception:  # the parser raises nothing narrower
        return None
    if isinstance(tree, sympy.MatrixBase):
        return tree.as_immutable()
    if not isinstance(tree, sympy.Basic):
        return None
    is_list = isinstance(tree, sympy.FiniteSet) and re.search(r"\bor\b", formula)
    if is_list and all(grader.is_relation(x) and not grader.is_equation(x) for x in tree.args):
        with contextlib.suppress(NotImplementedError):  # as for several variables
            return sympy.Or(*tree.args).as_set()
    # SymPy would take dx/dt for 0, since x is no function of t.
    rates = [one for one in tree.atoms(sympy.Derivative) if one.expr.is_Symbol]
    return tree.xreplace({rate: sympy.Symbol(str(rate), real=True) for rate in rates})


@functools.lru_cache(2**12)
def _is_huge(tree: Tree) -> bool:
    """Finds powers and factorials that no time would suffice for, from the inside out."""
    for node in sympy.postorder_traversal(tree):
        if isinstance(node, sympy.Pow | sympy.factorial) and node.is_number:
            with contextlib.suppress(TypeError, ValueError):
                if abs(complex(node.args[-1].evalf(3))) > _LARGEST_EXPONENT:
                    return True
    return False


def _without_names(answer: Tree, gold: Tree) -> tuple[Tree, Tree]:
    """The equation x = 9 is 9, unless the other side calls it something else."""
    name, value = _assignment(answer)
    gold_name, gold_value = _assignment(gold)
    if name is not None and gold_name is not None and name != gold_name:
        return answer, gold
    if grader.is_equation(value) or grader.is_equation(gold_value):
        return answer, gold
    return value, gold_value


def _assignment(tree: Tree) -> tuple[Tree | None, Tree]:
    """What is defined, and its value. A sum that is worked out, as in 2 + 3 = 5, has no name."""
    if not grader.is_equation(tree):
        return None, tree
    left, right = grader.take_first_relation(tree).lhs, grader.take_last_relation(tree).rhs
    if _is_number(left):
        return None, tree if _differ_at_a_point(left, right, _SHOWN) else right
    parts = left.args if isinstance(left, sympy.Tuple | sympy.Interval | sympy.Mul) else (left,)
    symbols = [part for part in parts if part not in (sympy.true, sympy.false)]
    is_name = all(isinstance(part, sympy.Symbol | AppliedUndef) for part in symbols)
    if is_name and isinstance(left, sympy.Mul):  # such as AB or Δx, and unlike xy
        is_name = any(str(part)[0].isupper() for part in symbols)
    return (left, right) if is_name and not right.has(*symbols) else (None, tree)


def _is_scalar(tree: Tree) -> bool:
    return isinstance(tree, sympy.Expr) and not tree.is_Matrix


def _is_equation_of_terms(tree: Tree) -> bool:
    return isinstance(tree, sympy.Eq) and all(map(_is_scalar, tree.args))


def _terms(equation: sympy.Eq) -> sympy.Expr:
    """What the equation says is 0, without denominators."""
    return sympy.numer(sympy.together((equation.lhs - equation.rhs).doit()))


def _is_number(tree: Tree) -> bool:
    return _is_scalar(tree) and bool(tree.is_number)


def _entries(tree: Tree) -> list[Tree]:
    if isinstance(tree, sympy.Interval):  # as which a pair is read too
        return [tree.start, tree.end]
    return list(tree) if isinstance(tree, sympy.Tuple | sympy.FiniteSet) else [tree]


def _numbers_in(tree: Tree) -> Iterator[sympy.Expr]:
    """The entries of a tuple, a set, a matrix or a relation that are numbers."""
    if _is_number(tree):
        yield tree
    elif isinstance(tree, sympy.MatrixBase):
        yield from filter(_is_number, tree)
    elif not isinstance(tree, sympy.Expr):
        for part in tree.args:
            yield from _numbers_in(part)


def _are_near(
    answer: sympy.Expr, gold: sympy.Expr, tolerance: float, has_decimals: bool
) -> bool | None:
    """Relative to the gold's size. None if their digits do not settle it."""
    exact, exact_gold = answer.doit(), gold.doit()
    if exact.is_Rational and exact_gold.is_Rational:
        return bool(abs(exact - exact_gold) <= sympy.Rational(str(tolerance)) * abs(exact_gold))
    value, gold_value = _at_a_point(answer), _at_a_point(gold)
    if value is None or gold_value is None:
        return None
    is_rounded = has_decimals and (exact.is_Rational or exact_gold.is_Rational)
    share = max(tolerance, _ROUNDED if is_rounded else 0)
    if abs(value - gold_value) > max(share, _EXACT) * abs(gold_value):
        return False
    return True if share else None


def _cancel(answer: Tree, gold: Tree) -> bool:
    """Unlike SymPy's `simplify`, it takes sinh for its exponentials, and ln(1/x) for -ln(x)."""
    if not (_is_scalar(answer) and _is_scalar(gold)):
        return False
    difference = sympy.expand_log((answer - gold).doit(), force=True)
    return bool(difference == 0 or difference.rewrite(HyperbolicFunction, sympy.exp).expand() == 0)


def _differ_at_a_point(answer: Tree, gold: Tree, share: float = _EXACT) -> bool:
    """Much quicker than to simplify their difference, and right at any scale."""
    value, gold_value = _at_a_point(answer), _at_a_point(gold)
    if value is None or gold_value is None:
        return False
    return bool(abs(value - gold_value) > share * abs(gold_value))


@functools.lru_cache(2**12)
def _at_a_point(tree: Tree) -> sympy.Expr | None:
    """The value when each variable and unknown function is one that its name chooses."""
    if not _is_scalar(tree) or tree.has(sympy.Sum, sympy.Product):
        return None
    point = {symbol: _number_for(symbol) for symbol in tree.free_symbols}
    known = tree.replace(
        lambda part: isinstance(part, AppliedUndef),
        lambda call: sympy.exp(_number_for(call.func) + sum(call.args) / 7),
    )
    try:
        value = known.doit().evalf(_DIGITS, subs=point, strict=True)
    except (PrecisionExhausted, TypeError, ValueError):
        return None
    is_found = all(part.is_Number and part.is_finite for part in value.as_real_imag())
    return value if is_found else None


def _number_for(name: object) -> sympy.Rational:
    return 1 + sympy.Rational(zlib.crc32(str(name).encode()), 2**32)


@functools.cache
def _registry() -> "pint.UnitRegistry":
    import pint  # slow to load, and few answers need it

    return pint.UnitRegistry()


@functools.lru_cache(2**10)
def _unit(text: str) -> "pint.Unit | None":
    try:
        return _registry().parse_units(text)
    except ImportError:
        raise
    except Exception:  # Pint passes on whatever its tokenizer raises
        return None


_REQUESTS: dict[str, Callable[..., object]] = {
    function.__name__: function
    for function in (equivalent, same_quantity, unit_name, rough_value, extract)
}


def _serve() -> None:
    logging.disable()
    with contextlib.suppress(ValueError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    replies, sys.stdout = sys.stdout, sys.stderr
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # ends the process, even inside native code
        try:
            result = _REQUESTS[name](*arguments)
        except Exception:  # SymPy can raise anything
            result = None
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
