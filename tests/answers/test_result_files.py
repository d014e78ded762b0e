"""Result files that could give a wrong figure without a word, and what each figure rests on."""

import csv
import json
import random
import re

import numpy as np
import pytest
from helpers import CASES, shared
from test_other_tools import counts, only, write

from calm_jax.text.lists import as_list


def bank(folder, *pairs, **cells):
    """A question for each text and gold."""
    rows = [{"question_id": n, "text": a, "gold": b, **cells} for n, (a, b) in enumerate(pairs)]
    return write(folder / "m.jsonl", rows)


@pytest.mark.parametrize(
    ("name", "wrong", "right"), [("g.jsonl", "false", "true"), ("g.csv", "False", "TRUE ")]
)
def test_corrected_verdicts_are_not_overwritten(calm, tmp_path, name, wrong, right):
    command = "score", bank(tmp_path, ("4", "4"), ("five", "5")), "--graded", tmp_path / name
    calm(*command)
    corrected = (tmp_path / name).read_bytes().replace(wrong.encode(), right.encode())
    (tmp_path / name).write_bytes(corrected)
    assert "--overwrite" in calm.refused(*command)
    assert (tmp_path / name).read_bytes() == corrected
    assert counts(calm("score", tmp_path / name)) == (2, 2, 2)
    calm(*command, "--overwrite")
    assert counts(calm("score", tmp_path / name)) == (2, 2, 1)


@pytest.mark.parametrize("name", ["a.jsonl", "z.csv", "inner/m.jsonl"])
def test_a_graded_bank_beside_its_source_counts_once(calm, tmp_path, name):
    bank(tmp_path, ("4", "4"), ("6", "5"))
    for _ in range(2):
        assert counts(calm("score", tmp_path, "--graded", tmp_path / name)) == (2, 2, 1)


@pytest.mark.parametrize("name", ["g.jsonl", "g.csv"])
def test_a_graded_bank_is_graded_again_as_its_source_was(calm, tmp_path, name):
    pairs = [
        ("Answer: DC", ["Washington", "DC"]),
        ("Answer: [1, 2]", [1, 2]),
        (r"\boxed{[1, 2]}", "[1, 2]"),
        ("['a', 'b']", "['a', 'b']"),
        ("-x", "-x"),
        ("Done \ud83d\0. Answer: 4", "4"),
        ("Answer: 1", "[1, 2]"),
        ("Answer: a", "['a', 'b']"),
    ]
    assert counts(calm("score", bank(tmp_path, *pairs), "--graded", tmp_path / name)) == (8, 8, 6)
    again = calm("score", tmp_path / name, "--grader", "auto")
    assert counts(again) == (8, 8, 6) and only(again)["regraded"]["differ"] == 0


@pytest.mark.parametrize(
    ("gold", "whole", "part", "any_one"),
    [
        ([1, 4], "[1, 4]", "4", ["1", "4"]),
        ([1, 4], "(1, 4)", "1", ["1", "4"]),
        ([2, 2], "[2, 2]", "2", ["2", "2"]),
        (["C", "A"], "A, C", "A", ["(C)", "(A)"]),
    ],
)
def test_a_list_of_numbers_or_letters_is_wanted_whole(calm, tmp_path, gold, whole, part, any_one):
    whole, part = f"Answer: {whole}", f"Answer: {part}"
    assert counts(calm("score", bank(tmp_path, (whole, gold), (part, gold)))) == (2, 2, 1)
    assert json.dumps(any_one) in calm.refused("score", bank(tmp_path, (part, gold)))
    assert counts(calm("score", bank(tmp_path, (part, any_one)))) == (1, 1, 1)
    drawn = bank(tmp_path, (part, list(map(str, gold))), format_version=1)
    assert counts(calm("score", drawn)) == (1, 1, 1)


def test_golds_with_a_text_after_their_letter_are_refused(calm, tmp_path):
    cities = zip("ABCDE", ["Paris", "Rome", "Oslo", "Bern", "Riga"], strict=True)
    pairs = [(f"Answer: {letter}", f"{letter}. {city}") for letter, city in cities]
    assert "'A. Paris'" in calm.refused("score", bank(tmp_path, *pairs))


@pytest.mark.parametrize("total", ["Total,,,,,,1", ",,,,,,1", ",,Total,,,,1"])
def test_a_total_row_is_named(calm, tmp_path, total):
    calm("score", CASES / "half-emoji-bank.jsonl", "--graded", tmp_path / "g.csv")
    with (tmp_path / "g.csv").open("a") as file:
        file.write(total + "\n")
    error = calm.refused("score", tmp_path / "g.csv")
    assert "line 4" in error and "a total" in error and "Upgrade" not in error


@pytest.mark.parametrize(
    "columns", ["text=reply,gold=truth", "text=examples.reply,gold=examples.truth"]
)
def test_records_inside_an_object_are_rows(calm, columns):
    result = calm("score", CASES / "nested-records.json", "--columns", columns)
    assert counts(result) == (3, 3, 0) and list(result["systems"]) == ["m"]


def test_records_may_lie_deeper_or_under_their_ids(calm, tmp_path):
    records = [{"response": "2", "target": "1"}, {"response": "2", "target": "2"}]
    for content in {"run": {"rows": records}}, dict(zip("ab", records, strict=True)):
        assert counts(calm("score", write(tmp_path / "m.json", [content]))) == (2, 2, 1)
    two_lists = write(tmp_path / "m.json", [{"dev": records, "test": records}])
    assert "Both 'dev' and 'test'" in calm.refused("score", two_lists)
    side_by_side = write(tmp_path / "m.json", [{"responses": ["2", "1"], "gold": ["1", "2"]}])
    assert "side by side" in calm.refused("score", side_by_side)


def test_gaokao_as_published(calm):
    path = shared("data/results/gaokao-maths-gpt-4.json")
    result = calm("score", path, "--columns", "text=model_output,gold=standard_answer")
    assert only(result)["questions"] == 214 and abs(only(result)["correct"] - 115) <= 3


def test_a_list_is_read_back_from_any_of_its_texts():
    rng = random.Random(0)
    pieces = [*"ab '\",[]\\\né", "' '", "...", "np.str_"]
    for _ in range(500):
        texts = [
            "".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(rng.randint(1, 5))
        ]
        array = np.array(texts)
        for saved in json.dumps(texts), str(texts), str(array), repr(array), str(list(array)):
            assert as_list(saved) == texts, saved


def test_lists_in_a_table(calm, tmp_path):
    assert counts(calm("score", CASES / "np-responses.csv")) == (2, 6, 4)
    with (tmp_path / "m.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["gold", "responses"], [4, np.array(["4"] * 2000)]])
    assert "NumPy has left entries out" in calm.refused("score", tmp_path / "m.csv")


def test_one_id_with_two_golds_is_refused(calm, tmp_path):
    replies = write(tmp_path / "m.jsonl", [{"question_id": 1, "text": "4"}])
    error = calm.refused("score", replies, "--golds", CASES / "golds-dup.csv")
    assert "line 4" in error and "'77' here and '4' before" in error


def test_inspect_wants_all_the_letters(calm):
    result = calm("score", CASES / "inspect-select-all.json", "--grader", "auto")
    assert counts(result) == (3, 3, 2) and only(result)["regraded"]["differ"] == 0


def test_an_unscored_sample_is_left_out_and_counted(calm):
    result = calm("score", CASES / "inspect-unscored.json")
    assert counts(result) == (2, 2, 1)
    assert (only(result)["missing_questions"], only(result)["lost_attempts"]) == (1, 1)


@pytest.mark.parametrize(
    ("temperatures", "systems"),
    [((0, 1), ["mock/m (temperature=0.0)", "mock/m (temperature=1.0)"]), ((1, 1.0), ["mock/m"])],
)
def test_inspect_runs_at_other_temperatures_are_other_systems(
    calm, tmp_path, temperatures, systems
):
    log = json.loads((CASES / "inspect-select-all.json").read_text())
    for run, temperature in enumerate(temperatures):
        log["eval"]["task_id"] = f"run-{run}"
        write(tmp_path / f"{run}.json", [log | {"plan": {"config": {"temperature": temperature}}}])
    assert list(calm("score", tmp_path)["systems"]) == systems


def test_a_gold_with_a_mark_before_it_is_read(calm):
    assert counts(calm("score", CASES / "gold-with-prefix.jsonl")) == (20, 20, 20)


@pytest.mark.parametrize(
    "form", ["<<{}>>", "Answer: {}", "[{}]", "result={}", "val:{}|end", "{} 。"]
)
def test_golds_of_any_form_give_all_correct_or_a_refusal(calm, tmp_path, form):
    path = bank(tmp_path, *((f"So the answer is {n}.", form.format(n)) for n in range(11, 31)))
    status, out, err = calm.run("score", path, "--json")
    assert form.format(11) in err if status else only(json.loads(out))["accuracy"] == 1


def test_unreadable_golds_are_left_out_until_they_are_most(calm, tmp_path):
    essay = "It all depends on the words. " * 10
    path = bank(tmp_path, ("4", "4"), ("5", "5"), ("6", essay))
    result = calm("score", path)
    assert counts(result) == (2, 2, 2) and only(result)["unreadable_golds"] == 1
    assert "1 of 3 questions left out for their golds" in calm.run("score", path)[1]
    error = calm.refused("score", bank(tmp_path, ("4", "4"), ("5", essay), ("6", essay)))
    assert "2 of 3 golds" in error and "It all depends" in error


def test_each_table_says_what_it_rests_on(calm, tmp_path):
    (golds := tmp_path / "golds.csv").write_text("id,gold\n" + "".join(f"{n},4\n" for n in "abcd"))
    rows = [
        {"system": "m", "question_id": "a", "text": "4", "stop_reason": "length"},
        {"system": "m", "question_id": "b", "text": "No idea"},
        {"system": "m", "question_id": "c", "text": "4", "fallback_share": 0.6},
        *({"system": "whole", "question_id": name, "text": "4"} for name in "abcd"),
    ]
    page = tmp_path / "page.html"
    _, out, _ = calm.run(
        "score", write(tmp_path / "m.jsonl", rows), "--golds", golds, "--report", page
    )
    basis = (
        "lacks 1 of 4 questions; 1 cut off; 1 unreadable; "
        "1 drawn in part at another temperature (20.0% of blocks)"
    )
    titles = [line for line in out.splitlines() if re.match("m: |whole less m|Rankings", line)]
    assert len(titles) == 3 and all(basis in title for title in titles)
    assert page.read_text().count(basis) >= 3


def test_a_relative_tolerance_is_off_by_default(calm, tmp_path):
    near = ("6630.65", "6630"), (r"\boxed{1.61\times10^{-19}}", "1.6e-19"), ("3.14", r"\pi")
    far = ("6700", "6630"), ("1e-30", "0"), (r"\boxed{1.7\times10^{-19}}", "1.6e-19")
    path = bank(tmp_path, *near, *far)
    assert counts(calm("score", path)) == (6, 6, 0)
    calm("score", path, "--relative-tolerance", 0.01, "--graded", tmp_path / "g.jsonl")
    graded = map(json.loads, (tmp_path / "g.jsonl").read_text().splitlines())
    assert [row["correct"] for row in graded] == [True] * 3 + [False] * 3
    assert "One percent is 0.01" in calm.refused("score", path, "--relative-tolerance", 1)


def test_an_empty_verdict_is_no_wrong_one(calm, tmp_path):
    (path := tmp_path / "m.csv").write_text("question_id,correct\na,1\nb,0\nb,\nc,\n")
    result = calm("score", path)
    assert counts(result) == (2, 2, 1)
    assert (only(result)["missing_questions"], only(result)["lost_attempts"]) == (1, 2)
    path.write_text("question_id,correct\na,1\nb,\n")
    assert "may mean wrong or not graded" in calm.refused("score", path)


def test_what_a_spreadsheet_leaves_in_a_table(calm, tmp_path):
    table = "question_id;gold;text;tokens\na;4;4;1500\nb;4;5;9\nc;#REF!;4;1\n"
    (path := tmp_path / "m.csv").write_text(table)
    result = calm("score", path)
    assert counts(result) == (2, 2, 1) and only(result)["unreadable_golds"] == 1
    path.write_text(table.replace("1500", "1.500"))
    assert "line 2: tokens is '1.500', which may be in thousands" in calm.refused("score", path)
    path.write_text("question_id,correct\na,1\nb,0\nTotal,1\n")
    assert "line 4: The row says 'Total'" in calm.refused("score", path)


def test_the_same_words_with_another_gold_are_another_question(calm, tmp_path):
    rows = [{"input": "Did he?", "target": gold, "text": "Yes"} for gold in ("Yes", "No", "yes")]
    assert counts(calm("score", write(tmp_path / "m.jsonl", rows))) == (2, 3, 2)


def test_minerva_differs_where_its_own_grader_errs(calm):
    path = shared("data/results/minerva-qwen2.5-14b.jsonl")
    columns = "question_id=idx,text=code,gold=gt,correct=score"
    regraded = only(calm("score", path, "--columns", columns, "--grader", "auto"))["regraded"]
    assert (regraded["now_right"], regraded["now_wrong"]) == (28, 1)  # docs/results/grading.md
