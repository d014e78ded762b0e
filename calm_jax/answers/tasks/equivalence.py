"""Mathematical equivalence, from Math-Verify.

That evaluates what a model wrote, so it runs in a process of its own, which the system stops when
a comparison takes too much time or memory. It can therefore be called from any thread.
"""

import atexit
import functools
import json
import math
import os
import pathlib
import re
import subprocess
import sys
import threading
from fractions import Fraction

from calm_jax._util.types import Json
from calm_jax.answers.tasks.formulas import for_parser, look_alike
from calm_jax.answers.tasks.numbers import as_number, undressed
from calm_jax.answers.tasks.units import Quantity, split_unit

MAX_LENGTH = 1000  # characters of an expression

_SEARCHED = 2000  # characters at a text's end
_SCRIPT = pathlib.Path(__file__).with_name("equivalence_worker.py")
_DECIMAL = re.compile(r"\.\d")
_DECIMAL_COMMA = re.compile(r"-?\d++,\d++")  # or a list of two numbers
_PAIR = re.compile(r"(?:\\left)?\[[^],]++,[^]]++\]")
_IN_BASE = re.compile(r"(\d\w*?)_\{?(\d+)\}?")
_TIME = re.compile(r"0?(\d\d?)(?::00|(:\d\d))?")


@functools.lru_cache(2**16)
def equivalent(answer: str, gold: str, tolerance: float = 0) -> bool | None:
    """None if the answer is too costly to evaluate. `tolerance` is a share of the gold.

    A unit may be left out on either side. Where both have one, the quantities must be equal.
    """
    if as_number(answer) == answer and as_number(gold) == gold:
        return _are_near(answer, gold, tolerance)
    if look_alike(answer, gold):
        return True
    ours, theirs = split_unit(answer), split_unit(gold)
    if ours.unit and theirs.unit:
        return _same_quantity(ours, theirs, tolerance)
    verdict = _same_value(ours.value, theirs.value, tolerance)
    unit = ours.unit or theirs.unit
    if verdict is False and unit == "%":
        return _same_value(_as_share(ours), _as_share(theirs), tolerance)
    if verdict is False and len(unit) <= 2 and unit.isalpha():  # it may be a variable
        return _same_value(undressed(answer), undressed(gold), tolerance)
    return verdict


@functools.lru_cache(2**16)
def rough_value(answer: str) -> str | None:
    """What equivalent answers share, or None for one that may equal answers of other values."""
    if as_number(answer) == answer:
        above, _, below = answer.partition("/")
        value = float(above) / float(below or 1)
    elif split_unit(answer).unit or _DECIMAL_COMMA.fullmatch(answer):
        return None
    else:
        value = _WORKER.ask("rough_value", for_parser(answer))
    # The factor keeps round numbers away from the places where the rounding turns.
    return None if value is None else f"{value * math.e:.3e}"


@functools.lru_cache(2**10)
def unit_name(unit: str) -> str | None:
    """One name for all spellings of a unit, or None if it is no physical one."""
    return _WORKER.ask("unit_name", unit)


def extract(text: str) -> str | None:
    """The expression that a text most likely gives as its answer."""
    return _WORKER.ask("extract", text[-_SEARCHED:])


def _are_near(answer: str, gold: str, tolerance: float) -> bool:
    if answer == gold or not tolerance:
        return answer == gold
    return abs(Fraction(answer) - Fraction(gold)) <= Fraction(str(tolerance)) * abs(Fraction(gold))


def _as_share(quantity: Quantity) -> str:
    return rf"\frac{{{quantity.value}}}{{100}}" if quantity.unit else quantity.value


def _same_quantity(answer: Quantity, gold: Quantity, tolerance: float) -> bool | None:
    if gold.unit in ("am", "pm"):
        times = [_TIME.fullmatch(one.value) for one in (answer, gold)]
        if times[0] and times[1]:
            return answer.unit == gold.unit and times[0].groups() == times[1].groups()
    if answer.unit != gold.unit:
        names = unit_name(answer.unit), unit_name(gold.unit)
        if None in names:
            if _stem(answer.unit) != _stem(gold.unit):
                return False
        elif names[0] != names[1]:
            ours, theirs = (for_parser(as_number(x.value) or x.value) for x in (answer, gold))
            return _WORKER.ask("same_quantity", ours, answer.unit, theirs, gold.unit, tolerance)
    return _same_value(answer.value, gold.value, tolerance)


def _stem(unit: str) -> str:
    return re.sub(r"(?<=\w\w)e?s?\b| ", "", unit.casefold())


def _same_value(answer: str, gold: str, tolerance: float) -> bool | None:
    numbers = as_number(answer), as_number(gold)
    if any(numbers):
        numbers = _with_point(answer), _with_point(gold)
    if numbers[0] and numbers[1]:
        return _are_near(numbers[0], numbers[1], tolerance)
    if look_alike(answer, gold):
        return True
    if any(numbers) and (_PAIR.fullmatch(answer) or _PAIR.fullmatch(gold)):
        return False  # SymPy would take [1, 1] for the one number in it
    in_bases = _IN_BASE.fullmatch(answer), _IN_BASE.fullmatch(gold)
    if in_bases[0] and in_bases[1]:  # Math-Verify ignores the bases
        return in_bases[0].groups() == in_bases[1].groups()
    has_decimals = bool(_DECIMAL.search(answer) or _DECIMAL.search(gold))
    formulas = for_parser(numbers[0] or answer), for_parser(numbers[1] or gold)
    return _WORKER.ask("equivalent", *formulas, tolerance, has_decimals)


def _with_point(text: str) -> str | None:
    """Beside one number, 0,6 is a number too."""
    text = text.replace("{,}", ",")
    is_decimal = _DECIMAL_COMMA.fullmatch(text)
    return as_number(text) or (as_number(text.replace(",", ".")) if is_decimal else None)


def _next_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline()


class _Worker:
    _process: subprocess.Popen[str] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)

    def ask(self, *request: str | float) -> Json:
        with self._lock:
            try:
                process = self._process or self._start()
                print(json.dumps(request), file=process.stdin, flush=True)
                reply = _next_line(process)
                if reply:
                    return json.loads(reply)
            except BaseException:  # such as Ctrl-C, after which the next reply would be this one's
                self._stop()
                raise
            self._stop()
            return None

    def _start(self) -> subprocess.Popen[str]:
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        command = [sys.executable, "-P", str(_SCRIPT)]
        self._process = subprocess.Popen(
            command,
            env=os.environ | paths,
            process_group=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        if not _next_line(self._process):
            raise RuntimeError("Math-Verify does not start. Reinstall math-verify.")
        return self._process

    def _stop(self) -> None:
        process = self._process
        if process:
            self._process = None
            process.kill()
            process.communicate()

    def _forget(self) -> None:
        self._process = None
        self._lock = threading.Lock()


_WORKER = _Worker()
