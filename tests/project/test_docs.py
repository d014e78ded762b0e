import json
import re

import pytest
from helpers import ROOT

from calm_jax._util.config import flatten
from calm_jax.train.config import load_config

DOCS = ROOT / "docs"


@pytest.mark.trains
def test_the_notebook_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((DOCS / "guide" / "notebook.ipynb").read_text())["cells"], {}
    for code in ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"):
        code = code.replace("STEPS = 1500", "STEPS = 2").replace("/*.py", "/[a-c]*.py")
        exec(code.replace("length = {", 'length = {"min_reconstruction": 0, '), names)
    assert "BrierLM: " in capsys.readouterr().out and names["result"].outputs[0].tokens


@pytest.mark.parametrize(
    "words",
    [
        "autoencoder",
        "transformer-m",
        "block-m",
        "tiny-calm",
        "calm-m",
        "calm-m head.kind=flow",
        "calm-m head.kind=diffusion",
    ],
)
def test_every_config_key_is_documented(words):
    preset, *overrides = words.split()
    documented = set(re.findall(r"(\w+)`", (DOCS / "reference" / "training.md").read_text()))
    assert {
        key.rpartition(".")[2] for key in flatten(load_config(preset, overrides).to_dict())
    } <= documented
