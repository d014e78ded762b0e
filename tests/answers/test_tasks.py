import json
import re

import numpy as np
import pytest
from helpers import shared

from calm_jax.answers.banks.writer import attempt_row, write_bank
from calm_jax.answers.tasks.generated import GENERATORS
from calm_jax.answers.tasks.task import open_task
from calm_jax.errors import InputError
from calm_jax.settings.tasks import Prompting


@pytest.mark.parametrize("name", GENERATORS)
def test_generated_questions_are_stable_and_different(name):
    task = open_task(name, 500, Prompting(shots=32))
    assert open_task(name, 7, Prompting(shots=0)).questions == task.questions[:7]
    assert open_task(name, 7, seed=1).questions[0].text != task.questions[0].text
    everything = task.questions + task.examples
    assert len({q.text for q in everything}) == len({q.id for q in everything}) == 532
    for style in "direct", "steps":
        task = open_task(name, 50, Prompting(style=style))
        for question in task.questions:
            assert task.grade(question, reply := task.completion(question)).correct
            assert task.stop[0] not in reply


def numbers(text):
    return [int(n) for n in re.findall(r"(?<!\^)\d+", text)]


def test_generated_golds_are_right():
    for question in open_task("addition", 8000).questions:
        assert int(question.gold) == sum(numbers(question.text))
    for question in open_task("lookup").questions:
        name = question.text.rpartition("What is ")[2].removesuffix("?")
        assert f"{name} is {question.gold}." in question.text
    laws = {
        "force": lambda mass, acceleration: mass * acceleration,
        "current": lambda ohms, volts: volts / ohms,
        "cart": lambda speed, acceleration, time: speed + acceleration * time,
        "train": lambda start, speed, end: (end - start) / speed,
        "gas": lambda heat, work: heat - work,
    }
    questions = open_task("math-physics", GENERATORS["math-physics"].limit).questions
    for math, physics in zip(questions[::2], questions[1::2], strict=True):
        assert (math.pair_id, math.gold, math.domain) == (physics.pair_id, physics.gold, "math")
        assert sorted(numbers(math.text)) == sorted(numbers(physics.text))
        (law,) = (law for word, law in laws.items() if word in physics.text)
        assert law(*numbers(physics.text)) == int(physics.gold)


def test_every_step_of_a_long_multiplication_holds_and_fits_the_default_limit():
    task = open_task("multiplication", 500, Prompting(style="steps"))
    for question in task.questions:
        a, b = numbers(question.text)
        assert int(question.gold) == a * b
        assert len(task.completion(question)) < task.max_new_tokens
        for line in question.solution.strip().splitlines():
            state, subtraction, *steps = line.split()
            factor, left, total = numbers(state)
            assert factor * left + total == a * b
            before, part, after = map(int, re.split("[-=]", subtraction))
            assert (before, after) == (left, left - part)
            for step in steps:
                sides = [[numbers(term) for term in side.split("+")] for side in step.split("=")]
                assert len({sum(map(np.prod, side)) for side in sides}) == 1
            digits = [step[-1] for step in steps[:-1]]
            assert int(steps[-1][-2:] + "".join(reversed(digits))) == total + a * part


def test_prompts_from_a_file(tmp_path):
    file = tmp_path / "quiz.csv"
    file.write_text("My quiz\n\nQuestion;Answer;Solution\n1+1?;2;Add.\n;;\nHalf?;0,5;Halve.\n")
    assert [(q.id, q.gold) for q in open_task(file).questions] == [
        ("quiz-0", "2"),
        ("quiz-1", "0.5"),
    ]
    task = open_task(file, prompting=Prompting(shots=1))
    (question,) = task.questions
    assert task.prompt(question) == "Question: Half?\nAnswer: 0.5\n\nQuestion: 1+1?\nAnswer:"
    assert task.stop == ("\n",)
    task = open_task(file, prompting=Prompting(shots=1, style="steps"))
    assert task.prompt(question) == (
        "Question: Half?\nAnswer: Let's think step by step. Halve.\n#### 0.5\n\n"
        "Question: 1+1?\nAnswer: Let's think step by step."
    )
    assert task.stop == ("\nQuestion:",)


def test_choices(tmp_path):
    rows = [{"question": "Q", "choices": ["7", "x", "0"], "answer": a} for a in (1, "b", "x")]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    (tmp_path / "b.csv").write_text("question,a,b,c,d,answer\nQ,7,x,0,,B\n")
    for question in (
        open_task(tmp_path / "a.json").questions + open_task(tmp_path / "b.csv").questions
    ):
        assert question[1:4] == ("Q\nA. 7\nB. x\nC. 0", "B", "choice")


@pytest.mark.parametrize("choices", [[1, 2, 3, 4], ["1", "2", "3", "4"]])
def test_a_gold_that_is_one_choices_index_and_anothers_text(tmp_path, choices):
    (file := tmp_path / "a.json").write_text(
        json.dumps({"question": "Q", "choices": choices, "gold": 2})
    )
    with pytest.raises(InputError, match="index of choice C and the text of choice B"):
        open_task(file)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("question,notes\nQ,1\n", {}, "line 2: A task needs text under 'gold'"),
        ("id,question,gold\n1,Q,1\n1,R,2\n", {}, "line 3: The id '1' is taken"),
        ("question,gold\nOne, or two?,1\n", {}, "needs quotes"),
        ("question,gold,grader\nQ,1,os:system\n", {}, "no grader 'os:system'"),
        ("question,gold\nQ,1\n", {"questions": 2}, "has 1 questions"),
        (
            "question,gold\nQ,1\nR,2\n",
            {"prompting": Prompting(shots=1, style="steps")},
            "'solution' column",
        ),
        ("", {}, "no questions"),
    ],
)
def test_bad_tasks(tmp_path, content, options, cause):
    (tmp_path / "task.csv").write_text(content)
    with pytest.raises(InputError, match=cause):
        open_task(tmp_path / "task.csv", **options)


def test_gsm8k_from_a_file():
    task = open_task(
        shared("data/gsm8k/test.jsonl"),
        prompting=Prompting(style="steps", examples=shared("data/gsm8k/train-200.jsonl")),
    )
    assert (len(task.questions), len(task.examples), task.questions[0].gold) == (1319, 4, "18")
    assert {q.grader for q in task.questions} == {"number"}
    assert all(task.grade(q, task.completion(q)).correct for q in task.questions)
    assert "<<" not in task.prompt(task.questions[0])


TASK = open_task("addition", 3)


def draw(path, settings=TASK.settings, shard=slice(None)):
    """Stands in for a model, which is right at every second attempt and truncated at the last."""
    with write_bank(path, settings, TASK.questions) as bank:
        for question in TASK.questions[shard]:
            bank.append(
                attempt_row(
                    "m",
                    TASK,
                    question,
                    n,
                    text=f" é {int(question.gold) + n % 2}",
                    tokens=[5, 6],
                    seed=n,
                    stop_reason="length" if n == 2 else "stop",
                    seconds=0.5,
                    log_probability=-1.0 - n,
                    entropy=float("nan"),
                )
                for n in range(3)
                if ("m", question.id, n) not in bank.done
            )
    return path.read_bytes()


def test_a_bank_resumes_from_any_byte(tmp_path):
    whole = draw(path := tmp_path / "bank.jsonl")
    line = whole.index(b"\n")
    for cut in [0, 1, 17, 18, line - 1, line, line + 1, line + 2, *range(50, len(whole), 211)]:
        path.write_bytes(whole[:cut])
        assert draw(path) == whole
    assert [json.loads(row)["correct"] for row in whole.splitlines()] == [True, False, False] * 3


def test_shards_score_as_one_bank(calm, tmp_path):
    whole = draw(tmp_path / "whole.jsonl")
    for shard in 0, 1:
        draw(tmp_path / "shards" / f"{shard}.jsonl", shard=slice(1 - shard, None, 2))
    expected = calm("score", tmp_path / "whole.jsonl")
    assert calm("score", tmp_path / "shards") == calm("score", tmp_path / "shards/*") == expected
    assert expected["systems"]["m"]["cost"] == {"tokens": 2, "seconds": 0.5}

    (tmp_path / "whole.jsonl").write_bytes(whole[:-20])
    result = calm("score", tmp_path / "whole.jsonl")
    assert result["systems"]["m"]["attempts"] == 8 and "cut short" in result["notes"][0]
    draw(tmp_path / "shards" / "hot.jsonl", {"temperature": 2})
    assert "different settings" in calm.refused("score", tmp_path / "shards")


def test_a_bank_refuses_what_would_spoil_it(tmp_path):
    whole = draw(path := tmp_path / "bank.jsonl")
    with pytest.raises(InputError, match="shots was 4 and is 2"):
        draw(path, TASK.settings | {"shots": 2})
    changed = [TASK.questions[0]._replace(gold="0")]
    with pytest.raises(InputError, match="has changed"), write_bank(path, TASK.settings, changed):
        pass
    with write_bank(path, TASK.settings) as bank:
        with pytest.raises(InputError, match="Another command is writing"):
            draw(path)
        with pytest.raises(ValueError, match="twice"):
            bank.append([json.loads(whole.splitlines()[0])])
    assert path.read_bytes() == whole
    newer = whole.replace(b'"format_version": 1', b'"format_version": 20')
    for content, cause in (
        (b'{"my": "notes"}', "not a row"),
        (b"x\n" + whole, "line 1"),
        (newer, "Upgrade"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=cause):
            draw(path)
        assert path.read_bytes() == content
