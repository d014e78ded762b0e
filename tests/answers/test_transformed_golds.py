"""Checks of the grader that need nobody's verdicts: a gold is rewritten, or it is changed."""

import json
import random
import re
import string
from decimal import Decimal

import pyarrow.parquet
import pytest
from helpers import shared

from calm_jax.answers import grade

PLAIN = re.compile(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?")
# A letter outside LaTeX's commands and words.
VARIABLE = re.compile(r"\\(?:text|mbox|begin|end) ?\{[^}]*\}|\\[a-zA-Z]+|\de-?\d|([a-zA-Z])")
# A list, a relation, a word, or a number with its unit or base: arithmetic on it makes no sense.
NO_TERM = re.compile(r"[,=$]|matrix|\\text|\\mbox|\\circ|\\pm|\d_|[a-zA-Z]{2}\.")
UNITS = [("m", "cm"), ("kg", "g"), ("m/s", "m/s^2"), ("mW", "MW"), ("days", "hours"), ("J", "K")]


def lines(path):
    return [json.loads(line) for line in shared(path).read_text().splitlines()]


def last_box(solution):
    start = end = solution.rindex("\\boxed{") + len("\\boxed{")
    while solution[end] != "}" or solution.count("{", start, end) > solution.count("}", start, end):
        end += 1
    return solution[start:end].strip()


def gsm8k():
    rows = lines("data/gsm8k/test.jsonl") + lines("data/gsm8k/train-200.jsonl")
    return [(row["answer"], row["answer"].rpartition("#### ")[2]) for row in rows]


def gsm8k_solutions():
    golds = [row["ground_truth"] for row in lines("data/gsm8k/model-solutions-660.jsonl")]
    return [(gold, gold.rpartition("A: ")[2]) for gold in golds]


def math_500():
    [path] = shared("data/results").glob("details_*.parquet")
    golds = pyarrow.parquet.read_table(path, columns=["gold"])["gold"].to_pylist()
    return [(gold, last_box(gold)) for [gold] in golds]


def minerva_solutions():
    rows = lines("data/results/minerva-qwen2.5-14b.jsonl")
    return [(row["solution"], last_box(row["solution"])) for row in rows]


def minerva():
    return [(row["gt"], row["gt"]) for row in lines("data/results/minerva-qwen2.5-14b.jsonl")]


def gaokao():
    rows = json.loads(shared("data/results/gaokao-maths-gpt-4.json").read_text())["example"]
    return [(row["standard_answer"], row["standard_answer"][0]) for row in rows]


SETS = gsm8k, gsm8k_solutions, math_500, minerva, minerva_solutions, gaokao


def is_term(answer):
    """Whether the answer is one number or formula. A lone letter or a word is neither."""
    return not NO_TERM.search(answer) and not answer.isalpha()


def equal_forms(answer):
    yield answer
    yield f" {answer} "
    if "\\frac" in answer:
        yield answer.replace("\\frac", "\\dfrac")
    if "(" in answer and not re.search(r"\\left|\\text|[][]|np\.", answer):
        yield answer.replace("(", "\\left(").replace(")", "\\right)")
    if PLAIN.fullmatch(answer):
        number = Decimal(answer)
        mantissa, exponent = f"{number:e}".split("e")
        yield f"{number:,f}"
        yield f"{number:e}"
        yield rf"{mantissa} \times 10^{{{int(exponent)}}}"
        yield rf"\frac{{{3 * number:f}}}{{3}}"
        yield rf"{answer} \, \text{{m/s}}"
        yield f"z = {answer}"
    elif is_term(answer):
        yield rf"\frac{{2 \cdot ({answer})}}{{2}}"
        yield f"-1 + ({answer}) + 1"


def replaced(text, place, new):
    return text[:place] + new + text[place + 1 :]


def changes(answer, rng):
    """Each kind of change, with an answer that it has made wrong."""

    def places(pattern, group=0):
        return [m.start(group) for m in re.finditer(pattern, answer) if m[group]]

    def other_digit(place):
        return replaced(answer, place, rng.choice([d for d in "1234" if d != answer[place]]))

    if digits := places(r"\d"):
        yield "value", other_digit(rng.choice(digits))
    if exponents := places(r"(?:\^\{?|\de)-?(\d)", 1):
        yield "exponent", other_digit(rng.choice(exponents))
    if signs := places("[-+]"):
        place = rng.choice(signs)
        yield "sign", replaced(answer, place, "+" if answer[place] == "-" else "-")
    if PLAIN.fullmatch(answer) and Decimal(answer):
        number = Decimal(answer)
        yield "value", f"{2 * number:e}"
        yield "value", f"{number * Decimal('1.0000001'):f}"
        yield "sign", f"{-number:f}"
        yield "exponent", rf"{number:f} \times 10^{{{rng.choice([-1, 1])}}}"
    elif is_term(answer) and not PLAIN.fullmatch(answer):
        yield "sign", f"-({answer})"
        yield "exponent", rf"({answer}) \times 10^{{-1}}"
    if letters := places(VARIABLE, 1):
        place = rng.choice(letters)
        yield "symbol", replaced(answer, place, rng.choice([x for x in "JQW" if x not in answer]))
        if is_term(answer):
            yield "symbol", replaced(answer, place, answer[place].swapcase())
    if re.search(r"\\(omega|lambda|pi|theta|tau|gamma|alpha)", answer):
        yield "symbol", re.sub(r"omega|lambda|pi|theta|tau|gamma|alpha", "psi", answer, count=1)
    with_unit = re.sub(r"(?<=.)(\^\\circ|\\(text|mbox)\{ \w+\})", r"\\text{ kg}", answer)
    if with_unit != answer:
        yield "unit", with_unit


def is_correct(answer, gold):
    return grade(rf"So it is $\boxed{{{answer}}}$.", gold).correct


@pytest.mark.parametrize("golds", SETS)
def test_a_gold_is_correct_in_any_equal_form(golds):
    pairs = [(form, gold) for gold, answer in golds() for form in equal_forms(answer)]
    assert [pair[0] for pair in pairs if not is_correct(*pair)] == []


@pytest.mark.parametrize("golds", SETS)
def test_a_changed_gold_is_wrong(golds):
    rng = random.Random(0)
    accepted = [
        (kind, answer, changed)
        for gold, answer in golds()
        for kind, changed in changes(answer, rng)
        if is_correct(changed, gold)
    ]
    assert accepted == []


@pytest.mark.parametrize("golds", [gsm8k, math_500, minerva])
def test_a_gold_with_a_unit_needs_that_unit_or_none(golds):
    rng = random.Random(0)
    numbers = [answer for _, answer in golds() if PLAIN.fullmatch(answer) and Decimal(answer)]
    for number in rng.sample(numbers, 100):
        unit, other = rng.sample(rng.choice(UNITS), 2)
        gold = rf"{number}\text{{ {unit}}}"
        assert is_correct(number, gold) and is_correct(rf"{number}\,\mathrm{{{unit}}}", gold)
        assert not is_correct(rf"{number}\text{{ {other}}}", gold), (gold, other)


FRAMES = [
    "@",
    "(@)",
    "Answer: @<|im_end|>",
    "Answer: @</s>",
    "答案： @ <eoa>",
    "【答案】@<eoa>",
    "故选：@。",
    "答案是@选项",
    "The answer is @ because it is harder.",
    "The answer is @ given the above.",
    "Answer: @ Paris",
    "Answer: @ - steel",
    "Answer: @; the others are soft",
    r"\boxed{\text{(@)}}",
    "I would choose @!",
    '{"answer": "@"}',
]
NO_ANSWERS = ["Answer: @ cat", "Answer: @ or Z", "Answer: @, Z", "Answer: Z and @", "Answer: @'s"]


@pytest.mark.parametrize("frame", FRAMES + NO_ANSWERS)
def test_every_letter_is_read_alike(frame):
    for letter in string.ascii_uppercase[:-1]:
        expected = (letter, True) if frame in FRAMES else (None, False)
        assert grade(frame.replace("@", letter), letter) == expected, letter


@pytest.mark.parametrize("letters", ["BCDA", "IJAH"])
def test_real_replies_keep_their_verdicts_when_the_letters_are_exchanged(letters):
    rows = json.loads(shared("data/results/gaokao-maths-gpt-4.json").read_text())["example"]
    table = str.maketrans("ABCD" + "IJH" * ("I" in letters), letters + "BCD" * ("I" in letters))
    for row in rows:
        text, [gold] = row["model_output"], row["standard_answer"]
        exchanged = grade(text.translate(table), gold.translate(table))
        assert exchanged.correct == grade(text, gold).correct, text
