"""What the first release stored still opens, and what it exported is still there."""

import inspect
import json
import operator
import shutil
from pathlib import Path

import pytest
import typer
from helpers import losses, reference

import calm_jax
from calm_jax.cli import app

RELEASE = reference("release-1")
EXPECTED, SURFACE = (
    json.loads((RELEASE / f"{n}.json").read_text()) for n in ("expected", "surface")
)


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


@pytest.mark.parametrize("name", EXPECTED["sample"])
def test_a_bank_resumes_with_its_first_prompts_and_lengths(calm, name):
    calm(*EXPECTED["sample"][name].split(), "--attempts", 2)
    rows = map(json.loads, Path(name).read_text().splitlines())
    found = [[row["question_id"], row["attempt"], row["tokens"]] for row in rows]
    assert sorted(found) == sorted(EXPECTED["attempts"][name])
    assert len(calm("score", name)["systems"]) == 1


def test_a_finished_study_is_not_run_again(calm):
    before = Path(EXPECTED["study"]).read_bytes()
    [cell] = calm("study", "study.yaml", "--out", "study")["cells"]
    assert cell["bank"] == EXPECTED["study"] and Path(cell["bank"]).read_bytes() == before


def test_every_call_that_worked_still_does():
    for name, old in SURFACE["names"].items():
        found = operator.attrgetter(name)(calm_jax)
        if old is None:
            continue
        signature = inspect.signature(found)
        for only_required in True, False:
            given = [p for p in old if not (only_required and p[2])]
            by_place = [key for key, kind, _ in given if kind.startswith("POSITIONAL")]
            by_name = {key: key for key, kind, _ in given if kind == "KEYWORD_ONLY"}
            bound = signature.bind(*by_place, **by_name).arguments
            assert all(bound.get(key) == key for key in by_place), name


def test_every_flag_is_still_there():
    for words, flags in SURFACE["flags"].items():
        command = typer.main.get_command(app)
        for word in words.split():
            command = command.commands[word]
        assert set(flags) <= {f for p in command.params for f in p.opts + p.secondary_opts}, words
