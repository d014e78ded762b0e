"""The presets for one GPU, at their real widths and a small batch."""

import pytest
from helpers import losses

FEW = (
    "steps=3",
    "window=32",
    "batch_size=2",
    "warmup=1",
    "lr=3e-4",
    "log_every=1",
    "valid_every=null",
    "min_reconstruction=0",
)


@pytest.mark.parametrize(("size", "parameters"), [("hour", 30e6), ("day", 120e6)])
def test_the_three_models_match(calm, size, parameters):
    plans = [
        calm("plan", f"{size}-{kind}", "vocab_size=32768", "--topology", "a100-1")
        for kind in ("calm", "block", "transformer")
    ]
    for plan in plans:
        assert plan["fits"] and plan["parameters"] == pytest.approx(parameters, rel=0.15)
        assert plan["train_flops"] == pytest.approx(plans[0]["train_flops"], rel=0.15)


@pytest.mark.parametrize("size", ["hour", "day"])
@pytest.mark.trains
def test_each_trains(calm, data, tmp_path, size):
    for kind in "autoencoder", "calm", "block", "transformer":
        frozen = ("--autoencoder", tmp_path / "autoencoder") * (kind == "calm")
        shallow = ("backbone.layers=1",) * (kind != "autoencoder")
        folders = "--data", data, "--out", tmp_path / kind, *frozen
        calm("train", f"{size}-{kind}", *FEW, *shallow, *folders)
        assert losses(tmp_path / kind)[-1][1] < losses(tmp_path / kind)[0][1]


def test_a_dry_run_checks_and_writes_nothing(calm, data, tmp_path):
    command = "train", "hour-block", "--data", data, "--out", tmp_path / "run", "--dry-run"
    assert "one batch needs" in calm.refused(*command)
    assert "does not split" in calm.refused(*command, *FEW, "accumulate=3")
    assert "--mesh" in calm.refused(*command, *FEW, "--mesh", "bogus")
    assert calm(*command, *FEW)["parameters"] > 1e7 and not (tmp_path / "run").exists()


@pytest.mark.trains
def test_a_sweep_over_sizes(calm, data, tmp_path):
    (tmp_path / "sweep.yaml").write_text(
        "model: tiny-block\n"
        "grid: {config: [tiny-block, tiny-transformer], size: {s: {steps: 1}, m: {steps: 2}}}\n"
        "set: {backbone.layers: 1, window: 32, muon: false, eval.samples: 2, eval.max_windows: 2}"
    )
    command = "sweep", tmp_path / "sweep.yaml", "--data", data, "--out", tmp_path / "out"
    planned, done = (calm(*command, *dry)["cells"] for dry in (["--dry-run"], []))
    assert [cell["train_flops"] for cell in planned] == [cell["train_flops"] for cell in done]
    assert (tmp_path / "out" / "scaling.png").read_bytes().startswith(b"\x89PNG")
