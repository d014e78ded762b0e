"""Tasks that are made on the spot, and are easy enough to tell small models apart."""

import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from calm_jax.answers.tasks.questions import Question


class _Problem(NamedTuple):
    statements: dict[str, str]  # by domain
    gold: int
    solution: str


def _addition(rng: random.Random) -> _Problem:
    a, b = rng.randint(10, 99), rng.randint(10, 99)
    tens, units = a // 10 * 10 + b // 10 * 10, a % 10 + b % 10
    solution = (
        f"The tens are {a // 10 * 10} + {b // 10 * 10} = {tens}. The units are "
        f"{a % 10} + {b % 10} = {units}. Together they are {tens} + {units} = {a + b}."
    )
    return _Problem({"": f"What is {a} + {b}?"}, a + b, solution)


_NAMES = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivan Jade Kai Lena Max Nora Omar Pia"


def _lookup(rng: random.Random) -> _Problem:
    codes = dict(zip(rng.sample(_NAMES.split(), 6), rng.sample(range(100, 1000), 6), strict=True))
    name = rng.choice(list(codes))
    facts = " ".join(f"{owner}'s code is {code}." for owner, code in codes.items())
    solution = f"The list says that {name}'s code is {codes[name]}."
    return _Problem({"": f"{facts} What is {name}'s code?"}, codes[name], solution)


# Each is a statement in mathematics, one in physics, and their common derivation; c = ab + d.
_DERIVATIONS = (
    (
        "What is {a} times {b}?",
        "A mass of {a} kg accelerates at {b} m/s^2. What is the net force on it, in newtons?",
        "{a} * {b} = {ab}.",
        "ab",
    ),
    (
        "If {a}x = {ab}, what is x?",
        "A resistor of {a} ohms has {ab} volts across it. What is the current, in amperes?",
        "{ab} / {a} = {b}.",
        "b",
    ),
    (
        "If f(x) = {d} + {a}x, what is f({b})?",
        "A cart moving at {d} m/s gains speed at {a} m/s^2 for {b} s. What is its speed, in m/s?",
        "{a} * {b} = {ab}, and {d} + {ab} = {c}.",
        "c",
    ),
    (
        "If {d} + {a}x = {c}, what is x?",
        "A train passes the {d} m mark at a steady {a} m/s. After how many seconds does it pass "
        "the {c} m mark?",
        "{c} - {d} = {ab}, and {ab} / {a} = {b}.",
        "b",
    ),
    (
        "What is {c} minus {d}?",
        "A gas takes in {c} J of heat and does {d} J of work. By how many joules does its internal "
        "energy rise?",
        "{c} - {d} = {ab}.",
        "ab",
    ),
)


def _math_and_physics(rng: random.Random) -> _Problem:
    a, b, d = rng.randint(2, 12), rng.randint(2, 12), rng.randint(1, 30)
    numbers = {"a": a, "b": b, "d": d, "ab": a * b, "c": a * b + d}
    *templates, unknown = rng.choice(_DERIVATIONS)
    math, physics, solution = (template.format(**numbers) for template in templates)
    return _Problem({"math": math, "physics": physics}, numbers[unknown], solution)


def _multiplication(rng: random.Random) -> _Problem:
    """By parts of the second factor, which are drawn, so that attempts err in different places."""
    a, b = rng.randint(1000, 9999), rng.randint(16, 25)
    lines, left, total = [""], b, 0
    while left:
        part = rng.randint(4, 9) if left > 9 else left
        steps = " ".join(_multiply_and_add(a, part, total))
        lines.append(f"{a}*{left:02}+{total:06}: {left:02}-{part}={left - part:02} {steps}")
        left, total = left - part, total + a * part
    return _Problem({"": f"What is {a} * {b}?"}, a * b, "\n".join(lines))


def _multiply_and_add(a: int, part: int, total: int) -> Iterator[str]:
    """The steps for a × part + total, from the last digit on.

    >>> print(*_multiply_and_add(48, 7, 1295))
    8*7+5+0=56+5+0=61 4*7+9+6=28+9+6=43 12+4=16
    """
    carry = 0
    for digit in map(int, reversed(str(a))):
        total, old = divmod(total, 10)
        new = digit * part + old + carry
        yield f"{digit}*{part}+{old}+{carry}={digit * part:02}+{old}+{carry}={new:02}"
        carry = new // 10
    yield f"{total:02}+{carry}={total + carry:02}"


class Generator(NamedTuple):
    draw: Callable[[random.Random], _Problem]
    limit: int  # of questions; safely fewer than there are different ones
    solution_tokens: int = 0  # room for its longest worked answer, if that is long


GENERATORS = {
    "addition": Generator(_addition, 8_000),
    "lookup": Generator(_lookup, 100_000),
    "multiplication": Generator(_multiplication, 80_000, solution_tokens=544),
    "math-physics": Generator(_math_and_physics, 10_000),
}


def generate_questions(name: str, seed: int) -> Iterator[Question]:
    """Different questions, in an order that depends only on `name` and `seed`."""
    rng, seen = random.Random(f"{name}/{seed}"), set[tuple[str, ...]]()
    while True:
        statements, gold, solution = GENERATORS[name].draw(rng)
        texts = tuple(statements.values())
        if texts in seen:
            continue
        problem = f"{name}-{seed}-{len(seen)}"
        seen.add(texts)
        for domain, text in statements.items():
            question = Question(problem, text, str(gold), solution=solution)
            paired = question._replace(id=f"{problem}-{domain}", domain=domain, pair_id=problem)
            yield paired if domain else question
