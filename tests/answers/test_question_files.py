"""All of a question reaches the prompt, and its gold is one that a reply can match."""

import json

import pytest
from helpers import CASES
from test_other_tools import write

from calm_jax.answers.tasks.task import open_task
from calm_jax.errors import InputError
from calm_jax.settings.tasks import Prompting


def task_of(folder, *rows, **options):
    return open_task(write(folder / "t.jsonl", rows), **options)


@pytest.mark.parametrize(
    ("name", "text", "gold"),
    [
        ("option-columns.csv", "Capital of France?\nA. Rome\nB. Paris\nC. Oslo\nD. Bern", "B"),
        ("instruction-and-input.jsonl", "Multiply the two numbers.\n\n6 and 7", "42"),
        (
            "context-and-question.jsonl",
            "Tom has 3 apples and 4 pears.\n\nHow many fruits has Tom?",
            "7",
        ),
        ("list-gold.csv", "Capital of the US?", ("Washington", "DC")),
    ],
)
def test_the_known_cases(name, text, gold):
    task = open_task(CASES / name)
    [question] = task.questions
    assert (task.prompt(question), question.gold) == (f"Question: {text}\nAnswer:", gold)


@pytest.mark.parametrize(
    "choices",
    [
        {"choice_1": "x", "choice_2": "y", "choice_3": ""},
        {"opa": "x", "opb": "y"},
        {"ending0": "x", "ending1": "y"},
        {"choices": {"label": ["1", "2"], "text": ["x", "y"]}},
        {"options": {"A": "x", "B": "y"}},
        {"options": "['x' 'y']"},
        {"answer_choices": ["x", "y"]},
    ],
)
def test_choices_in_any_layout_are_asked(tmp_path, choices):
    [question] = task_of(tmp_path, {"question": "Which?", "answer": "y", **choices}).questions
    assert (question.text, question.gold) == ("Which?\nA. x\nB. y", "B")


def test_choices_under_an_unknown_name_are_not_dropped(tmp_path):
    row = {"question": "Which?", "candidates": ["x", "y"], "answer": "B"}
    with pytest.raises(InputError, match="choices=candidates"):
        task_of(tmp_path, row)
    prompting = Prompting(columns={"choices": "candidates"})
    [question] = task_of(tmp_path, row, prompting=prompting).questions
    assert question.text == "Which?\nA. x\nB. y"
    inline = {"question": "Which? (A) x (B) y", "tags": ["easy", "new"], "answer": "B"}
    assert task_of(tmp_path, inline).questions[0].gold == "B"


def test_a_row_whose_choices_are_letters_is_no_header(tmp_path):
    (path := tmp_path / "t.csv").write_text("question,op1,op2,op3,answer\nFive?,I,V,X,V\n")
    [question] = open_task(path).questions
    assert (question.text, question.gold) == ("Five?\nA. I\nB. V\nC. X", "B")


def test_a_letter_that_is_another_choice_is_ambiguous(calm, tmp_path):
    path, out = CASES / "letter-choices.jsonl", tmp_path / "bank.jsonl"
    error = calm.refused("sample", "no-model", "--task", path, "--attempts", 1, "--out", out)
    assert "line 1" in error and "ambiguous" in error
    row = {"question": "Which?", "choices": ["O", "B", "A"], "answer": "(A)"}
    assert task_of(tmp_path, row).questions[0].gold == "A"


@pytest.mark.parametrize(
    ("listed", "choices", "whole", "any_one"),
    [
        ([1, 4], None, "[1, 4]", ["1", "4"]),
        (["A", "C"], ["x", "y", "z"], "A,C", ["(A)", "(C)"]),
        ([0, 2], ["x", "y", "z"], "A,C", ["(A)", "(C)"]),
    ],
)
def test_a_list_of_numbers_or_letters_is_ambiguous(tmp_path, listed, choices, whole, any_one):
    def accepts(gold, answer):
        task = task_of(tmp_path, {"question": "Which?", "choices": choices, "answer": gold})
        return task.grade(task.questions[0], f"Answer: {answer}").correct

    with pytest.raises(InputError, match="two meanings") as refusal:
        accepts(listed, whole)
    assert f'"{whole}"' in str(refusal.value) and json.dumps(any_one) in str(refusal.value)
    assert accepts(whole, whole) and not accepts(whole, any_one[1])
    assert accepts(any_one, any_one[1])


def test_golds_are_checked_before_the_model_is_opened(calm, tmp_path):
    sound = [{"question": f"{n}?", "answer": f"# {n}"} for n in (11, 12)]
    essay = {"question": "Why?", "answer": "It all depends on the words. " * 10}
    task = task_of(tmp_path, essay, *sound)
    assert task.left_out == ("t-0",)
    assert [task.grade(question, "Answer: 11").correct for question in task.questions] == [1, 0]
    path, out = write(tmp_path / "t.jsonl", [sound[0], essay, essay]), tmp_path / "bank.jsonl"
    error = calm.refused("sample", "no-model", "--task", path, "--attempts", 1, "--out", out)
    assert "2 of 3 golds" in error and "It all depends" in error


def test_one_id_is_one_question(tmp_path):
    with pytest.raises(InputError, match="line 2: The id '1' is taken"):
        task_of(tmp_path, *({"id": 1, "question": "?", "answer": n} for n in (4, 77)))


def test_a_sample_has_every_subject_and_grows_at_its_end(tmp_path):
    rows = [{"question": f"{n}?", "answer": n, "subject": f"s{n // 100}"} for n in range(400)]
    few, more = (task_of(tmp_path, *rows, questions=n, sampled=True).questions for n in (40, 80))
    assert few == more[:40] and len({question.domain for question in few}) == 4
    assert task_of(tmp_path, *rows, questions=40, sampled=True, seed=1).questions != few
