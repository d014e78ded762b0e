"""What a run keeps when it resumes, and what it refuses to begin."""

import json

import pytest
import yaml
from helpers import SMALL_AUTOENCODER, SMALL_CALM

import calm_jax
from calm_jax.train.config import load_config
from calm_jax.train.metrics import read_metrics

pytestmark = pytest.mark.trains

SIZES = {"window": 16, "batch_size": 2, "width": 8, "warmup": 1}
SMALL = ("tiny-autoencoder", *(f"{key}={value}" for key, value in SIZES.items()))


@pytest.fixture
def train(calm, data, tmp_path):
    return lambda *words: calm("train", *words, "--data", data, "--out", tmp_path / "run")


@pytest.fixture
def refusal(calm, data, tmp_path):
    return lambda *words: calm.refused("train", *words, "--data", data, "--out", tmp_path / "run")


def checkpoints(folder):
    return sorted(int(step.name) for step in (folder / "run" / "checkpoints").iterdir())


def stored_config(folder):
    return yaml.safe_load((folder / "run" / "config.yaml").read_text())


def as_the_second_release_wrote(folder):
    path = folder / "run" / "calm-run.json"
    manifest = json.loads(path.read_text())
    for key in "preset", "kept", "sums":
        del manifest[key]
    del manifest["config"]["min_reconstruction"], manifest["config"]["model"]["random_tokens"]
    path.write_text(json.dumps(manifest | {"presets": 2}))


def test_a_key_that_is_not_given_keeps_the_runs_value(train, refusal, tmp_path):
    train(*SMALL, "keep_every=2", "keep_last=2", "lr=0.01", "--checkpoint-every", 1, "--steps", 5)
    before = stored_config(tmp_path)
    assert train("tiny-autoencoder")["step"] == 5
    train("tiny-autoencoder", "--steps", 9)
    assert stored_config(tmp_path) == before | {"steps": 9}
    assert checkpoints(tmp_path) == [2, 4, 6, 8, 9]
    assert "lr was 0.01 and is now 0.02" in refusal("tiny-autoencoder", "lr=0.02")
    assert "of the preset tiny-autoencoder" in refusal("hour-autoencoder")


def test_kept_checkpoints_outlast_any_later_rule(train, tmp_path):
    train(*SMALL, "keep_every=2", "keep_last=1", "--steps", 5)
    (tmp_path / "own.yaml").write_text("base: tiny-autoencoder\nkeep_every: 3\nsteps: 7")
    train(tmp_path / "own.yaml")
    train(*SMALL, "keep_every=null", "--steps", 10)
    assert checkpoints(tmp_path) == [2, 4, 6, 10]


def test_the_defaults_of_a_whole_config_delete_nothing(data, tmp_path):
    first = calm_jax.preset("tiny-autoencoder", SIZES, steps=4, checkpoint_every=1, keep_last=5)
    for config in first, calm_jax.preset("tiny-autoencoder", SIZES, steps=5):
        calm_jax.train_model(config, data, tmp_path / "run")
    assert checkpoints(tmp_path) == [1, 2, 3, 4, 5]


def test_a_run_of_the_second_release_keeps_its_recipe_and_checkpoints(train, refusal, tmp_path):
    train(*SMALL, "random_tokens=0", "keep_every=1", "--steps", 4)
    as_the_second_release_wrote(tmp_path)
    assert "width was 8 and is now 24" in refusal("tiny-autoencoder", "width=24")
    assert "model.kind was autoencoder" in refusal("tiny-transformer", *SMALL[1:3])
    assert "holds another run" in refusal("tiny-paper-autoencoder", *SMALL[1:])
    train(*SMALL, "--steps", 5)
    train("tiny-autoencoder", "--steps", 6)
    assert checkpoints(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert stored_config(tmp_path)["model"]["random_tokens"] == 0


def test_a_run_for_which_the_second_release_chose_the_first_recipe_resumes(train, tmp_path):
    sizes = *SMALL[1:], "latent_size=10", "feed_forward=8", "muon=false"
    train("tiny-flow-autoencoder", *sizes, "--steps", 1)
    as_the_second_release_wrote(tmp_path)
    assert train("tiny-autoencoder", *sizes, "--steps", 2)["step"] == 2


@pytest.mark.parametrize("longer", [("--steps", 20), ("--steps", 20, "decay_until=20")])
def test_a_finished_run_goes_on_at_the_rate_of_a_longer_one(train, refusal, tmp_path, longer):
    begin = *SMALL, "lr=0.01", "decay_until=4", "--log-every", 1
    train(*begin, "--steps", 4)
    assert "decay_until=20" in refusal(*begin, "--steps", 20)
    assert "decay_until was 4" in refusal(*SMALL, "decay_until=20")
    train(*SMALL, *longer)
    rates = {row["step"]: row["lr"] for row in read_metrics(tmp_path / "run")}
    expected = [0.0005, 0.01, 0.01, 0.00525, 0.0005]
    assert [rates[step] for step in (4, 5, 10, 15, 20)] == pytest.approx(expected)


def test_a_new_run_decays_until_its_end_unless_told_otherwise():
    def decay(*overrides):
        return load_config("tiny-calm", overrides).optimizer.decay_until

    assert (decay("steps=6000"), decay("steps=10")) == (6000, 2270)
    assert decay("decay_until=100", "steps=6000") == 100
    assert load_config("calm-m", ["steps=999999"]).optimizer.decay_until is None


def test_calm_does_not_begin_on_a_poor_autoencoder(calm, data, train, refusal, tmp_path):
    poor = tmp_path / "poor"
    calm("train", *SMALL_AUTOENCODER, "--data", data, "--out", poor, "--steps", 1)
    share = calm("eval", poor, "--data", data)["reconstruction_accuracy"]
    command = *SMALL_CALM, "--autoencoder", poor
    for error in refusal(*command), refusal(*command, "--dry-run"):
        said = float(error.split("reconstructs ")[1].split("%")[0])
        assert said == pytest.approx(100 * share, abs=3) and "min_reconstruction=0" in error
    assert not (tmp_path / "run").exists()
    train(*command, "min_reconstruction=0", "--steps", 1)
    assert train(*command, "min_reconstruction=0.9", "--steps", 2)["step"] == 2
    tuning = "finetune", "window=16", "--init", tmp_path / "run", "--data", data
    assert "reconstructs" in calm.refused("train", *tuning, "--out", tmp_path / "tuned")
