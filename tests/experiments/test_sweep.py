import csv
from unittest import mock

import pytest
from helpers import SMALL_AUTOENCODER

from calm_jax import InputError
from calm_jax.sweep.grid import read_cells, shipped
from calm_jax.sweep.report import write_report
from calm_jax.sweep.run import Sweep


@pytest.mark.parametrize("name", shipped())
def test_every_shipped_sweep_validates_and_varies_something(name):
    cells = read_cells(name)
    configs = {
        (cell.model.resolve(), cell.autoencoder and cell.autoencoder.resolve()) for cell in cells
    }
    assert len(configs) == len({cell.folder for cell in cells}) == len(cells) > 2
    assert (max(model.steps for model, _ in configs) < 5000) == name.startswith("tiny-")


def test_cells_share_autoencoders_and_agree_with_them():
    cells = read_cells("tiny-calm", ["block_size=2,4", "lr=1e-3,2e-3", "steps=7"])
    assert (len(cells), len({cell.autoencoder_folder for cell in cells})) == (4, 2)
    last = cells[-1].model.resolve()
    assert (last.model.block_size, last.optimizer.lr, last.steps) == (4, 2e-3, 7)
    assert cells[0].autoencoder.resolve().model.block_size == 2


def test_a_cell_is_its_settings_however_they_are_written():
    first = read_cells("tiny-calm", ["lr=1e-3,2e-3", "steps=5"])
    second = read_cells("tiny-calm", ["steps=5", "optimizer.lr=0.001,0.002", "seed=0,1"])
    assert [cell.folder for cell in first] == [cell.folder for cell in second[::2]]


def test_the_command_line_replaces_an_axis_or_is_refused():
    cells = read_cells("tiny-alpha", ["alpha=1.5", "lr=1,2"], common=["seed=3"])
    assert [cell.model.resolve().model.head.alpha for cell in cells] == [1.5, 1.5]
    assert cells[0].model.resolve().seed == cells[0].autoencoder.resolve().seed == 3
    with pytest.raises(InputError, match="batch_size=8 clashes with the axis K"):
        read_cells("k", common=["batch_size=8"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: tiny-calm\ngird: {lr: [1]}", "Did you mean 'grid'"),
        ("grid: {lr: [1]}", "config to vary"),
        ("model: tiny-calm\ngrid: {lr: 1}", "list of values"),
        ("model: tiny-flow-calm\ngrid: {block_size: [4, 3]}", "At block_size=3: .* K = 3"),
        ("model: tiny-calm\ngrid: {eval.smaples: [4]}", "Did you mean 'eval.samples'"),
        ("model: tiny-calm\ngrid: {eval.window: [8, 7]}", "window of 7"),
        ("model: tiny-transformer\ngrid: {autoencoder.lr: [1, 2]}", "has no autoencoder"),
        (f"model: tiny-calm\ngrid: {{seed: {list(range(1001))}}}", "limit is 1,000"),
    ],
    ids=range(8),
)
def test_mistakes_are_named_before_anything_trains(tmp_path, text, message):
    (tmp_path / "sweep.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cells(str(tmp_path / "sweep.yaml"))


@pytest.mark.trains
def test_a_sweep_survives_divergence_and_resumes(calm, data, tmp_path):
    arguments = "sweep", *SMALL_AUTOENCODER, "steps=3", "--data", data, "--out", tmp_path
    [first] = calm(*arguments, "lr=5e-3,5e-3")["cells"]
    written = (tmp_path / first["path"] / "calm-run.json").read_text()
    result = calm(*arguments, "lr=1e30,5e-3")
    assert result["cells"][1] == first
    assert (tmp_path / first["path"] / "calm-run.json").read_text() == written
    with open(result["table"]) as file:
        diverged, done = csv.DictReader(file)
    assert (diverged["status"], diverged["loss"], done["lr"]) == ("diverged", "", "5e-3")
    assert float(done["reconstruction_accuracy"]) == first["reconstruction_accuracy"]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("size", "expected"), [(4, 9.0), (8, 5.0)])
def test_stored_scores_of_only_four_tokens_of_a_block_are_made_again(
    calm, data, tmp_path, monkeypatch, size, expected
):
    old = {"brier": [9.0] * 4, "brier_stderr": [1.0] * 4, "brier_lm": 9.0, "block_size": size}
    new = old | {"brier_lm": 5.0, "brier_by_start": []}
    trained = {"loss": 1.0, "train_flops": 1e9, "path": "run"}
    monkeypatch.setattr(Sweep, "_train", mock.Mock(return_value=trained))
    monkeypatch.setattr(Sweep, "_contents", mock.Mock(return_value=[]))
    monkeypatch.setattr(Sweep, "_score", mock.Mock(side_effect=[old, new]))
    arguments = "sweep", "tiny-block", "lr=1e-3,1e-3", "--data", data, "--out", tmp_path
    scores = [calm(*arguments)["cells"][0]["brier_lm"] for _ in range(3)]
    assert scores == [9.0, expected, expected]


def test_labels_stay_text(tmp_path):
    row = {"labels": {"a": r"=SUM($\x$)"}, "loss": -1.5, "status": "done", "path": "run"}
    with open(write_report([row], tmp_path)["table"]) as file:
        assert list(csv.reader(file))[1][:2] == [r"'=SUM($\x$)", "-1.5"]


def test_an_axis_of_configs_gets_the_plot_against_flops(tmp_path):
    rows = [
        {
            "labels": {"config": name},
            "train_flops": flops,
            "brier_lm": 2.0,
            "status": "done",
            "path": "run",
        }
        for name, flops in (("tiny-calm", 1e9), ("tiny-block", 2e9))
    ]
    assert write_report(rows, tmp_path)["scaling_plot"] == str(tmp_path / "scaling.png")
    assert (tmp_path / "scaling.png").read_bytes().startswith(b"\x89PNG")
