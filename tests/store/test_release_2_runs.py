"""Prepared data and half-finished runs that the second release stored."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import losses, reference

RUNS = reference("release-2") / "runs"
EXPECTED = json.loads((RUNS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED["train"])
@pytest.mark.trains
def test_a_run_goes_on_as_that_release_would_have(calm, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "copy"))
    calm(*EXPECTED["train"][name].split(), "--steps", 4)
    found = [loss for _, loss in losses(Path(name))]
    assert found == pytest.approx(EXPECTED["losses"][name], rel=1e-4)
