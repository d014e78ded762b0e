import pytest

from calm_jax.data.shards import Corpus


@pytest.mark.parametrize(
    ("preset", "parameters", "flops"),
    [
        ("calm-m", 371e6, 2.9e8),
        ("calm-l", 735e6, 4.6e8),
        ("calm-xl", 1.82e9, 9.4e8),
        ("transformer-s", 281e6, 4.4e8),
        ("transformer-m", 465e6, 7.9e8),
        ("transformer-l", 849e6, 15e8),
    ],
)
def test_the_papers_table(calm, preset, parameters, flops):
    plan = calm("plan", preset)
    assert plan["parameters"] == pytest.approx(parameters, rel=0.01)
    assert plan["flops_per_token"] == pytest.approx(flops, rel=0.05)
    assert plan["fits"]
    assert plan["hours"] == pytest.approx(plan["train_flops"] / (0.4 * 256 * 197e12 * 3600))


def test_state_is_three_floats_a_parameter_and_shrinks_with_fsdp(calm):
    whole, split = (calm("plan", "autoencoder", "--mesh", m) for m in ("fsdp=1", "fsdp=16"))
    assert whole["state_bytes"] == pytest.approx(12 * 75_832_064, rel=1e-6)
    assert split["state_bytes"] == pytest.approx(whole["state_bytes"] / 16, rel=0.01)


def test_not_fitting_is_an_answer(calm):
    assert not calm("plan", "calm-xl", "--mesh", "data=256")["fits"]
    status, out, _ = calm.run("plan", "calm-xl", "--topology", "v5e-1")
    assert status == 0 and "does NOT fit" in out


@pytest.mark.parametrize(("topology", "chips"), [("h100-8", 8), ("v4-64", 32), ("2xv5e-256", 512)])
def test_the_suggestion_covers_the_batch(calm, topology, chips):
    plan = calm("plan", "calm-m", "--topology", topology)
    tensor = int(dict(part.split("=") for part in plan["mesh"].split(",")).get("tensor", 1))
    assert (plan["fits"], plan["chips"]) == (True, chips)
    assert plan["windows_per_chip"] * plan["accumulate"] * chips / tensor == 256


def test_mistakes(calm):
    assert "v5e-256" in calm.refused("plan", "calm-m", "--topology", "tpu")
    assert "does not split" in calm.refused("plan", "calm-m", "batch_size=7")


def test_chip_hours_passes_and_a_chip_by_its_figures(calm, data):
    plan = calm("plan", "tiny-block", "--data", data, "--topology", "chip-2", "--chip", "100,8")
    assert plan["chip_hours"] == pytest.approx(plan["train_flops"] / (0.4 * 100e12 * 3600))
    assert plan["chip_hours"] == pytest.approx(2 * plan["hours"])
    assert plan["passes"] == pytest.approx(plan["tokens"] / len(Corpus.open(data).train))


def test_activations_are_computed_again_only_where_they_would_not_fit(calm):
    def remat(topology, *overrides):
        return calm("plan", "transformer-s", "--topology", topology, *overrides)["remat"]

    assert not remat("h100-8") and remat("h100-8", "remat=true")
    assert not remat("a100-40gb-8", "accumulate=16") and remat("a100-40gb-8", "accumulate=2")


@pytest.mark.parametrize(("memory", "words"), [(2**34, "without remat"), (2**25, "with remat")])
@pytest.mark.trains
def test_the_trainer_decides_by_the_devices_memory(
    calm, data, tmp_path, monkeypatch, memory, words
):
    monkeypatch.setattr("calm_jax.train.program.device_memory", lambda: memory)
    command = "train", "tiny-transformer", "width=16", "muon=false", "steps=1", "--data", data
    status, _, error = calm.run(*command, "--out", tmp_path)
    assert status == 0 and words in " ".join(error.split())
