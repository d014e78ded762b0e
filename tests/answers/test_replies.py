"""Real models' answers: how they are read, compared and grouped into votes."""

import concurrent.futures
import json
import random

import pytest
from helpers import CASES, shared

from calm_jax.answers import grade
from calm_jax.answers.tasks import equivalence, extraction, votes
from calm_jax.answers.tasks.votes import Ballots

ANSWERS = [
    json.loads(line)
    for name in ("answers.jsonl", "answers-2.jsonl")
    for line in (CASES / name).read_text().splitlines()
]


@pytest.mark.parametrize("case", ANSWERS, ids=[case["question_id"] for case in ANSWERS])
def test_the_known_cases(case):
    assert grade(case["text"], case["gold"]).correct == case["right"]


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        (
            r"\boxed{\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}}",
            r"\begin{pmatrix}1/2\\2\end{pmatrix}",
            1,
        ),
        (r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}", r"\begin{pmatrix}1\\2\end{pmatrix}", 0),
        (r"So $\boxed{-2}$ and $\boxed{1}$.", "1, -2", 1),
        (r"So $\boxed{-2}$ and $\boxed{1}$.", "1", 0),
        (r"\boxed{5, 7}", "5", 0),
        (r"\boxed{2^{10}}", "1024", 1),
        (r"\boxed{(1,200)}", "1200", 0),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        (r"\boxed{[2, 5)}", "(2,5)", 0),
        (r"\boxed{8}. To check our answer: $2 \cdot 8 = 16$.", "8", 1),
        (r"\boxed{8}. No, the final answer is 9.", "9", 1),
        (r"\boxed{\frac{1}{\sqrt{1+\frac{1}{\sqrt{\frac{1}{9}}}}}}", "0.5", 1),
        ("The answer is sqrt(8).", r"2\sqrt{2}", 1),
        (r"Hence the area is $\frac{\pi}{2}$ in all.", r"\pi/2", 1),
        ("47 + 38", "85", 0),
        ("The answer is 47 + 38.", "85", 0),
        ("The answer is 2", "3-1", 0),
        ("#### A\nToo soft.\n\n#### B\nHard.\n\nThe answer is B.", "B", 1),
        ("#### Option A\nIs it hard?\n\n#### Option B\nYes.\n\nANSWER: B", "B", 1),
        ("#### 3 red boxes\nThey hold 21.\n\n#### 3 blue boxes\nSo there are 42.", "42", 1),
        ("There are 6 boxes.\n\nQuestion: how many pens?\n\nThe answer is 42.", "42", 1),
        (" 18\n\nQuestion: Tom has 3 apples and", "18", 1),
        ("Die Antwort ist 12.\n\nFrage: Und 3 + 4?\nAntwort: 7", "12", 1),
        ("<|channel|>analysis<|message|>41?<|channel|>final<|message|>42", "42", 1),
        ("<think>a</think>So 42.<think>Or is the answer 42, or", "42", 0),
        ("<answer>\n\\boxed{\\frac12}\n</answer> after 3 tries", "0.5", 1),
        ("La respuesta correcta es (D).", "D", 1),
        ("The answer is (A), (B), and (C).", "A", 0),
        ("The correct option is **Z**.", "Z", 1),
        ("Le total est 3\u202f400,5 euros.", "3400.5", 1),
        ("Es sind 1.200.000.", "1200000", 1),
        ("It is 1,00,000 rupees.", "100000", 1),
        ("Donc 0,125.", "0.125", 1),
        ("The answer is Ross.", ["David", "Ross"], 1),
        ("It is 4.", ["four", "4"], 1),
        ("The answer is Bob.", ["David", "Ross"], 0),
    ],
)
def test_other_cases_of_those_kinds(text, gold, right):
    assert grade(text, gold).correct == right


def test_the_quick_path_reads_as_the_full_one(monkeypatch):
    rng = random.Random(0)
    pieces = [*"17 \n.,:?", "#### ", "#### 5", r"\boxed{3}", "answer is", "<think>", "\nQ"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(7))) + "#### 5" for _ in range(3000)]
    quick = list(map(extraction.find_number, texts))
    monkeypatch.setattr(extraction, "_MAY_CHANGE_THE_READING", extraction.re.compile(""))
    assert quick == list(map(extraction.find_number, texts))


def test_a_costly_comparison_is_stopped_off_the_main_thread():
    costly = r"\boxed{\sum_{n=1}^{99999999} \frac{1}{n + \sqrt{n}}}", r"\boxed{9^{9^{9^9}}}"
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        grades = list(pool.map(grade, [*costly, r"\boxed{\sqrt{81}}"], ["9"] * 3, timeout=120))
    assert [one.correct for one in grades] == [False, False, True]


def test_the_worker_is_replaced_when_the_system_stops_it():
    assert equivalence.equivalent("1+1", "2")
    endless = r"\binom{999999999}{499999999}", "x"
    assert equivalence.equivalent(*endless) is None
    assert equivalence.equivalent("1+2", "3")


def test_votes_follow_the_grader(calm, tmp_path):
    (tmp_path / "g.py").write_text(
        "import re\n"
        "plain = lambda text: re.sub(r'boxed|d?frac|\\W', '', text)\n"
        "def same(text, gold): return plain(text) == plain(gold)\n"
        "def named(text, gold): return text, same(text, gold)\n"
    )
    for options in [], *(["--grader", f"{tmp_path}/g.py:{name}"] for name in ("same", "named")):
        [system] = calm("score", CASES / "split-vote.jsonl", *options)["systems"].values()
        assert (system["correct"], system["delivered_from_all"]["majority"]) == (3, 1)


def test_wrong_answers_are_grouped_too_and_no_gold_helps():
    ballots = Ballots(is_mathematics=True)
    answers = r"\sqrt{8}", "3", r"2\sqrt{2}", r"\sqrt{9}", "1 < x < 2", "(1, 2)"
    assert [answers.index(ballots.vote(answer)) for answer in answers] == [0, 1, 0, 1, 4, 4]
    knows_the_gold = Ballots(False, lambda text, gold: grade(text, ["one", "uno"]))
    assert [knows_the_gold.vote(answer) for answer in ("one", "uno")] == ["one", "uno"]


@pytest.mark.parametrize(
    ("text", "gold", "warning"),
    [
        ("I give up.", "4", "3 of 4 attempts of m (75.0%) have no answer that can be read. Ask"),
        ("The capital is Paris, of course", "Paris", "the gold is among their words. Ask"),
        ("The answer is (A).\nThe answer is (C).", "A", "declare several choices"),
    ],
)
def test_what_may_move_the_result_is_shown(calm, tmp_path, text, gold, warning):
    rows = [{"question_id": 1, "text": one, "gold": gold} for one in (text, text, text, gold)]
    (bank := tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, _, err = calm.run("score", bank)
    assert status == 0 and warning in err and "--grader" in err


def test_math_500_as_published(calm, tmp_path):
    [details] = shared("data/results").glob("details_*.parquet")
    [published] = calm("score", details)["systems"].values()
    assert (published["correct"], published["questions"]) == (466, 500)
    [again] = calm("score", details, "--grader", "auto")["systems"].values()
    assert again["regraded"]["compared"] == 500 and again["regraded"]["differ"] == 0


@pytest.mark.parametrize(
    ("text", "gold", "right"),
    [
        ("**Answer:** She makes **$18** per day from 9 eggs.", "18", True),
        ("She sells **9 eggs** at $2, and 9 * 2 = 18.", "18", True),
        ('{"answer": 18, "confidence": 0.9}', "18", True),
        ("Total: 18 (rounded to 2 decimal places)", "18", True),
        ("**Answer:**\n\n- 18 dollars", "18", True),
        ("The answer is 18.\n\nChecking the answer: 18 / 2 = 9 eggs.", "18", True),
        ("analysisThe answer is 5? no. assistantfinalIt is 7", "7", True),
        ("The answer is **B**.\n\nThe most tempting wrong answer is C.", "B", True),
        ("Therefore, **B** is the correct answer.", "B", True),
        (r"\boxed{90°}", r"90^\circ", True),
        (r"\boxed{√2}", r"\sqrt{2}", True),
        (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}", False),
        (r"\boxed{52_9}", "52_8", False),
        ("Answer: O2H", "H2O", False),
        ("The answer is 2½", "2", False),
        ("The answer is $70k.", "70", False),
        ("Answer: 3:30", "3", False),
        ("It is 1200", "1\u202f200", True),
    ],
)
def test_replies_in_the_style_of_chat_models(text, gold, right):
    assert grade(text, gold).correct == right


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("The answer is 500 cm.", "5 m", "500 m"),
        ("The length is 5 centimeters.", "5 cm", "5 meters"),
        ("Answer: 5 Feet", "5 ft", "5 meters"),
        ("Answer: 4:30 PM", "4:30 p.m.", "4:30 a.m."),
        ("The speed is 12 m/s^2.", "12", "2"),
        ("The answer is approximately 12.3 m/s^2.", "12.3", "2"),
        (r"The answer is $\frac{\pi}{3}$.", r"\pi/3", "3"),
        (r"The answer is $\frac{1}{2} e^{2t}$.", r"e^{2t}/2", "0.5"),
        ("The answer is √2 ≈ 1.41.", "1.41", "2"),
        (r"\boxed{\tau\ln(1/\Delta)}", r"-\tau\ln\Delta", r"\tau\ln\Delta"),
        (r"\boxed{(1e-9, 2)}", "(10^{-9}, 2)", "(2e-9, 2)"),
        (r"\boxed{x \geq 4}", r"[4,\infty)", r"(4,\infty)"),
        (r"\boxed{y = 2x + 1}", "2x+1", "z = 2x + 1"),
        (r"Die Antwort ist \boxed{70.000}", "70000", "70"),
        ("Gewinn: 70.000 €", "70000", "70"),
        ("The answer is 70.000", "70", "70000"),
        (r"\boxed{12}. Wait, I dropped a term, so the total is 15.", "15", "12"),
        (r"\boxed{A}. Actually, no. The answer is C.", "C", "A"),
        ('```json\n{"reasoning": "Not A", "answer": "B"}\n```', "B", "A"),
        ("No, it does not.", "no", "yes"),
        ("【答案】ABD", "A,B,D", "AB"),
        ("The answer is [1, 1/4].", "[1, 0.25]", "[0.25, 1]"),
        ("The answer is [1, 1].", "[1, 1]", "[1, 2]"),
        ("The answer is 1.", "1", "[1, 1]"),
        ("The answer is 10^6.", "1e6", "10"),
        ("The answer is 6.4 x 10^-27 kg.", "6.4e-27", "6.4e-26"),
        (r"\boxed{k_B T}", r"k_{\mathrm{B}}T", "K_b t"),
        (r"\boxed{R_a}", "R_{a}", "r_a"),
        ("Answer: 5000 mV", "5 V", "5000 V"),
        ("Answer: 09:00 AM", "9:00 am", "9:00 pm"),
        ("Answer: 9 a.m.", "9:00 am", "9:30 am"),
        ("Jawabannya adalah 70.000", "70000", "70"),
        ("\\boxed{12}\n\nCorrection: 15", "15", "12"),
        (r"\boxed{B}. Sorry, I meant C.", "C", "B"),
        ('{"answer": "Paris"}\nHope this helps!', "Paris", "Rome"),
        ('{"answer": "Paris"}\nNo, the answer is Rome.', "Rome", "Paris"),
        ("{'answer': 'Paris'}", "Paris", "Rome"),
        ("{'answer': 42, 'confidence': 0.9}", "42", "0.9"),
        ("Answer: <b>5</b>", "5", "6"),
    ],
)
def test_a_reply_matches_one_gold_and_not_its_neighbour(text, right, wrong):
    assert grade(text, right).correct and not grade(text, wrong).correct


@pytest.mark.parametrize(
    ("text", "golds"),
    [
        ("It is either 18 or 20 dollars.", ["18", "20"]),
        (r"\boxed{18 \text{ or } 20}", ["18", "20"]),
        ("Answer: between 18 and 20", ["18", "20"]),
        ("Answer: 18 to 20", ["18", "20"]),
        ("Answer: **18** or **20**", ["18", "20"]),
        ("The answer is ±2.", ["2", "-2"]),
        ("The answer is >5.", ["5"]),
        ("The answer is 2x.", ["2"]),
        (r"The answer is $\pm 2$.", ["2", "-2"]),
        ("Answer: x > 5", ["5"]),
        ("Answer: 1, 1", ["1"]),
        ("The answer is not 18.", ["18"]),
        ("So it is π / 2.", ["2"]),
        ("If we look at (B), it is a joke. This is a hyper", ["B"]),
    ],
)
def test_a_reply_that_does_not_settle_has_no_vote(text, golds):
    assert [grade(text, gold) for gold in golds] == [(None, False)] * len(golds)


@pytest.mark.parametrize(
    ("form", "last_again"),
    [("x+@", "49+x"), (r"(@, \sqrt{8})", r"(49, 2\sqrt{2})"), ("@, x, -1", "-1, 49, x")],
)
def test_distinct_formulas_are_not_compared_in_pairs(monkeypatch, form, last_again):
    comparisons = []

    def counted(*pair):
        comparisons.append(pair)
        return equivalence.equivalent(*pair)

    monkeypatch.setattr(votes, "equivalent", counted)
    ballots = Ballots(is_mathematics=True)
    answers = [form.replace("@", str(n)) for n in range(50)]
    assert [ballots.vote(answer) for answer in [*answers, last_again]] == [*answers, answers[-1]]
    assert len(comparisons) < len(answers)
