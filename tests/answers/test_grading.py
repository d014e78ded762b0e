import random
import string
from fractions import Fraction

import pytest

from calm_jax.answers.tasks.choices import find_choice
from calm_jax.answers.tasks.extraction import canonical, find_number, find_text
from calm_jax.answers.tasks.grading import grade, open_grader
from calm_jax.errors import InputError

NUMBERS = {
    "$29.00.": "29",
    "**73**": "73",
    "1,200": "1200",
    "−5": "-5",
    r"\boxed{\frac{1}{2}}": "0.5",
    "A: 18": "18",
    " 47 + 38 = 85": "85",
    "The answer is 47 + 38 = 85. That took 2 steps.": "85",
    "The answer is 18 dollars, for 9 eggs.": "18",
    "The answer is 5. No, wait: the answer is 7.": "7",
    "**Answer:** $1,250.50\nI used 3 steps.": "1250.5",
    "A: She has 16 - 3 = 13 eggs, and sells 9 of them for $18.": "18",
    "#### Step 1\nAdd 2.\n#### 2. Multiply\nSo it is 12.": "12",
    r"so $x = \boxed{-\dfrac{2}{6}}$ in 4 cases": "-1/3",
    r"\boxed{1{,}000 \text{ m}}": "1000",
    r"\boxed{90^\circ}": "90",
    "She needs 1 1/2 cups": "1.5",
    "It costs -$4": "-4",
    "About .5": "0.5",
    "40%": "40",
    "1.5e3": "1500",
    "1.8 million": "1800000",
    "They are 1,2,3": "3",
    "<think>The answer is 3.</think> 4": "4",
    "#### Solution\nWe get \\boxed{42} after 3 days.": "42",
    "#### Counting the days\nWe get \\boxed{42} after 3 days.": "42",
    "The answer is 12 when n = 3.": "12",
    "The answer is 18 (9 eggs at price = 2).": "18",
    "The answer is 3 pears + 2 pears = 5.": "5",
    "Sure!\n\n**Question:** What is 2+3?\n\n**Answer:** 5\n\nQuestion: 1+1?\nAnswer: 2": "5",
    "No idea.\n\nQuestion: What is 2+3?\nAnswer: 5": None,
    "The answer is 10.\nWait, is 10 right?\nNo. The final answer is \\boxed{12}": "12",
    "I do not know.": None,
    "": None,
    "1/0": None,
    r"\boxed{2\sqrt{3}}": None,
}


@pytest.mark.parametrize("text", NUMBERS)
def test_numbers(text):
    assert find_number(text) == NUMBERS[text]


@pytest.mark.parametrize(
    "text",
    [
        "9 * 2 = 18\n#### 18\n\nQuestion: Tom has 2 and gets 3. How many?\nAnswer: 2 + 3\n#### 5",
        "#### 18\nTom has 2 apples and gets 3.\n#### 5",
        "She makes 18 dollars.\n\nQuestion: What is 2 + 3?\n#### 5",
        "She makes 18 dollars.\n\n**Problem 2:** Add 2 and 3.\n#### 5",
        "The answer is 18.\n\nTom has 2 apples and gets 3. How many has he?\n#### 5",
        "She makes \\boxed{18}.\n\nTom has 2 apples and gets 3. How many has he?\n#### 5",
        "Question: What is 9 * 2?\nAnswer: 18\nQ: What is 2 + 3?\nA: 5",
    ],
)
def test_an_invented_question_is_ignored(text):
    assert grade(text, "18") == ("18", True)


@pytest.mark.parametrize(
    "text",
    [
        "9^9^9^9",
        "#### 9**9**9**9",
        r"\boxed{9^{9^{9}}}",
        "9" * 100_000,
        "9e999999999",
        "9" + ",999" * 50_000,
    ],
    ids=range(6),
)
def test_monsters_are_wrong(text):
    assert grade(text, "9") == (None, False)


def test_nothing_is_run(tmp_path):
    assert not grade(f"#### __import__('os').mkdir({str(tmp_path / 'x')!r}) or 1 + 1", "2").correct
    assert not list(tmp_path.iterdir())


def test_numbers_survive_any_spelling():
    rng = random.Random(0)
    frames = "{}", "So it is {}.", "#### {}", "2 + 2 is 4.\nA: {}", "**{}**", r"\boxed{{{}}} of 7"
    for _ in range(2000):
        cents = rng.randint(-(10 ** rng.randint(1, 12)), 10 ** rng.randint(1, 12))
        digits = f"{abs(cents) // 100:{rng.choice(['', ','])}}.{abs(cents) % 100:02}"
        forms = digits, f"${digits}0", f"{abs(cents)}/100", rf"\frac{{{abs(cents)}}}{{100}}"
        text = rng.choice(frames).format(rng.choice("-−") * (cents < 0) + rng.choice(forms))
        assert Fraction(find_number(text)) == Fraction(cents, 100), text


def test_any_text_is_graded():
    rng = random.Random(0)
    pieces = [*"0019 \n.,-/^e{}$=?()a٣²", "####", r"\boxed{", r"\frac", "answer is", "\nQ:", "\nA:"]
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randrange(14)))
        if (number := find_number(text)) is not None:
            assert canonical(number) == number == find_number(f"#### {number}"), text
        assert find_choice(text) in (None, *string.ascii_uppercase)
        assert find_text(text) != ""


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (" B", "B"),
        ("(c) Paris", "C"),
        ("B. 12 metres", "B"),
        ("A cat is no fish, so the answer is **D**.", "D"),
        (r"\boxed{\text{C}}", "C"),
        ("I would pick option b here", "B"),
        ("I think it is a trick", None),
        ("#### Analysis\nParis is it.\n\nThe answer is B", "B"),
        ("#### Final Answer\nB", "B"),
        ("The answer is B because it is", "B"),
        ("The answer is A because it is", "A"),
        ("The answer is a cat", None),
        ("The answer is B or C", None),
        ("Answer: I don't know", None),
        ("Either (a) or (b)", None),
    ],
)
def test_choices(text, letter):
    assert find_choice(text) == letter


@pytest.mark.parametrize(
    "form",
    [
        "#### Reasoning\nIt is a city.\nThe answer is X",
        r"\boxed{\text{X}}",
        "The answer is X. It is big.",
        "#### X\nWhat is the capital of Spain?\nThe answer is Madrid",
        "Sure! It is a city.\n#### X\n\nQuestion: And of Spain?\n#### Madrid",
    ],
)
def test_texts(form):
    for city in "Paris", "St. Louis":
        assert grade(form.replace("X", city), city) == (city.lower(), True)


def test_the_gold_picks_the_grader():
    assert grade("It is 1/2", "0.50").correct
    assert grade("(b)", "B").correct
    assert grade('The answer is "New  York".', "new york").correct
    assert not grade("New York City", "new york").correct
    assert not grade("Apollo 13", "Route 13").correct
    assert grade("18", "She sells 9 eggs.\n#### 18").correct
    with pytest.raises(InputError, match="finds no answer in the gold 'Paris'"):
        grade("3", "Paris", "number")


def test_a_users_grader(tmp_path):
    file = tmp_path / "my grader.py"
    file.write_text(
        "def near(text, gold): return abs(float(text) - float(gold)) < 1\n"
        "def pair(text, gold): return text[0], text[0] == gold\n"
        "def vague(text, gold): return 'no'\n"
    )
    assert open_grader(f"{file}:near")("3.5", "3") == ("3.5", True)
    assert open_grader(f"{file}:pair")("xy", "y") == ("x", False)
    assert open_grader("operator:contains")("abc", "b").correct
    for name, cause in (
        ("near", "raised ValueError"),
        ("vague", "returned 'no'"),
        ("x", "no function"),
    ):
        with pytest.raises(InputError, match=cause):
            open_grader(f"{file}:{name}")("text", "3")
