"""What the first release stored still opens."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import losses, reference

RELEASE = reference("release-1")
EXPECTED = json.loads((RELEASE / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))


@pytest.mark.parametrize("command", EXPECTED["eval"])
def test_the_scores_are_the_same(calm, command):
    # The CPU kernel rounds the inputs of a low-bit product to 16 bits.
    tolerance = 1e-3 if command.split()[1] in ("rtn", "gptq", "awq") else 1e-5
    result = calm(*command.split())
    assert EXPECTED["eval"][command]
    for key, value in EXPECTED["eval"][command].items():
        assert result[key] == pytest.approx(value, rel=tolerance, abs=1e-9)


@pytest.mark.parametrize("name", EXPECTED["train"])
@pytest.mark.trains
def test_a_run_resumes_by_the_command_that_began_it(calm, name):
    calm(*EXPECTED["train"][name].split(), "--steps", 4)
    found = [loss for _, loss in losses(Path(name))]
    assert found == pytest.approx(EXPECTED["losses"][name], rel=1e-4)


def test_a_chat_bank_scores_and_does_not_grow(calm):
    before = Path("chat.jsonl").read_bytes()
    assert len(calm("score", "chat.jsonl")["systems"]) == 1
    command = EXPECTED["sample"]["chat.jsonl"].split()
    assert "gave a chat other prompts" in calm.refused(*command, "--attempts", 2)
    assert Path("chat.jsonl").read_bytes() == before


def test_a_bank_resumes_with_its_first_prompts_and_lengths(calm):
    name = "plain.jsonl"
    calm(*EXPECTED["sample"][name].split(), "--attempts", 2)
    rows = map(json.loads, Path(name).read_text().splitlines())
    found = [[row["question_id"], row["attempt"], row["tokens"]] for row in rows]
    assert sorted(found) == sorted(EXPECTED["attempts"][name])
    assert len(calm("score", name)["systems"]) == 1


def test_a_finished_study_is_not_run_again(calm):
    before = Path(EXPECTED["study"]).read_bytes()
    [cell] = calm("study", "study.yaml", "--out", "study")["cells"]
    assert cell["bank"] == EXPECTED["study"] and Path(cell["bank"]).read_bytes() == before
