"""`teacher`, `init` and `freeze`, through the commands."""

import json

import numpy as np
import pytest
from flax import nnx
from helpers import hugging_face_folder, losses

import calm_jax
from calm_jax.core.trees import named_arrays
from calm_jax.io.run import read_run

pytestmark = pytest.mark.trains

SHORT = "window=32", "muon=false", "log_every=1", "warmup=5"
DECODER = "decoder_feed_forward=32"


@pytest.fixture(scope="module")
def teacher(calm, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher") / "run"
    sizes = "layers=1", "width=32", "feed_forward=32", "max_positions=64", "lr=1e-2", "steps=100"
    calm("train", "tiny-transformer", *SHORT, *sizes, "--data", data, "--out", out)
    return out


@pytest.fixture(scope="module")
def distil(data, teacher):
    keys = *SHORT, DECODER, "teacher.temperature=0.5", "freeze=backbone|embedding", "steps=6"
    return "tiny-block", *keys, "--init", teacher, "--teacher", teacher, "--data", data


@pytest.fixture(scope="module")
def student(calm, distil, tmp_path_factory):
    out = tmp_path_factory.mktemp("student") / "run"
    return calm("train", *distil, "--out", out), out


def test_it_resumes_bit_for_bit_and_only_with_its_teacher(calm, distil, student, tmp_path):
    calm("train", *distil, "steps=3", "--out", tmp_path)
    other = "--teacher", student[1], "--out", tmp_path
    assert "its --teacher was different" in calm.refused("train", *distil, *other)
    calm("train", *distil, "--out", tmp_path)
    assert losses(tmp_path) == losses(student[1])
    assert losses(tmp_path)[-1][1] < losses(tmp_path)[0][1]


def test_frozen_parameters_stay_and_have_no_optimiser_state(teacher, student):
    before, after = read_run(teacher).arrays, read_run(student[1]).arrays
    moved = [name for name in before if not np.array_equal(before[name], after[name])]
    assert moved == ["output.weight"]
    stored = (student[1] / "checkpoints" / "6" / "optimizer" / "_METADATA").read_text()
    assert "decoder" in stored and "backbone" not in stored


def test_the_temperature_stays_with_the_model_and_is_shown(calm, student, tmp_path):
    loaded = calm_jax.load(student[1])
    calm_jax.save(loaded.model, loaded.tokenizer, tmp_path / "saved")
    assert calm_jax.load(tmp_path / "saved").model.config.trained_temperature == 0.5
    status, _, shown = calm.run("generate", tmp_path / "saved", "--prompt", " one")
    assert status == 0 and "temperature of 0.5" in shown


def test_plan_and_init_model_agree_with_the_run(calm, distil, teacher, student):
    chip = "--topology", "a100-1"
    plan = calm("plan", *distil, *chip)
    for cost in "train_flops", "teacher_flops":
        assert plan[cost] == student[0][cost] > 0
    alone = calm("plan", "tiny-block", *SHORT, DECODER, "steps=6", "--init", teacher, *chip)
    assert "teacher_flops" not in alone and plan["parameters"] < alone["parameters"]

    keys = {"decoder_feed_forward": 32, "freeze": "backbone, embedding"}
    for init in teacher, calm_jax.load(teacher).model:
        model = calm_jax.init_model(calm_jax.preset("tiny-block", init=init, **keys), init=init)
        trained = named_arrays(nnx.state(model, nnx.Param))
        assert sum(array.size for array in trained.values()) == plan["parameters"]
        np.testing.assert_array_equal(
            trained["output.weight"], read_run(teacher).arrays["output.weight"]
        )


def test_a_sweep_starts_each_cell_from_init(calm, distil, student, tmp_path):
    scoring = "eval.samples=2", "eval.max_windows=2"
    [cell] = calm("sweep", *distil, "seed=[0]", *scoring, "--out", tmp_path)["cells"]
    assert cell["loss"] == student[0]["loss"]
    listed = calm("sweep", *distil, "seed=[0,1]", "--dry-run")
    assert listed["teacher_flops"] == 2 * student[0]["teacher_flops"]
    assert cell["intervals"].keys() >= {"perplexity", "brier_lm"}


def test_a_compressed_teacher_teaches_calm(calm, data, teacher, autoencoder_run, tmp_path):
    calm("compress", teacher, "--method", "rtn", "--bits", 8, "--out", tmp_path / "small")
    keys = *SHORT, "latent_size=8", "blocks=1", "steps=8", "teacher.weight=0.8"
    models = "--init", teacher, "--teacher", tmp_path / "small", "--autoencoder", autoencoder_run
    run = "tiny-flow-calm", *keys, *models, "--data", data
    trained = calm("train", *run, "--out", tmp_path / "run")
    assert calm("plan", *run, "--topology", "a100-1")["train_flops"] == trained["train_flops"]
    assert losses(tmp_path / "run")[-1][1] < losses(tmp_path / "run")[0][1]
    assert json.loads((tmp_path / "run" / "calm-run.json").read_text())["teacher"]["sha256"]


def test_a_head_in_order_learns_as_at_1_and_keeps_the_temperature(calm, data, teacher, tmp_path):
    codes = tmp_path / "codes"
    calm("train", "tiny-autoencoder", *SHORT, "steps=1", "--data", data, "--out", codes)
    models = "--init", teacher, "--teacher", teacher, "--autoencoder", codes
    run = "tiny-calm", *SHORT, "steps=3", "min_reconstruction=0", *models, "--data", data
    for temperature in 1, 0.5:
        out = tmp_path / str(temperature)
        calm("train", *run, f"teacher.temperature={temperature}", "--out", out)
    warm, cold = (calm_jax.load(tmp_path / name).model for name in ("1", "0.5"))
    assert losses(tmp_path / "1") == losses(tmp_path / "0.5")
    assert cold.config.trained_temperature == 0.5
    state = warm(np.arange(8)[None])
    np.testing.assert_allclose(cold.first_logits(state), 2 * warm.first_logits(state), rtol=1e-6)
    assert calm_jax.preset("finetune", init=cold).model.head.temperature == 1
    again = calm_jax.preset(str(tmp_path / "0.5" / "config.yaml"), {"teacher.temperature": 1})
    assert again.model.head.temperature == 1


def test_what_cannot_work_is_refused(calm, data, teacher, student, autoencoder_run, tmp_path):
    foreign = hugging_face_folder("llama3", tmp_path)
    for arguments, cause in [
        (("tiny-block", "--teacher", foreign), "tokenizer"),
        (("tiny-block", "--teacher", autoencoder_run), "no likelihoods"),
        (("tiny-autoencoder", "--teacher", teacher), "takes no --teacher"),
        (("tiny-transformer", "--teacher", student[1]), "blocks of 4"),
        (("tiny-block", "--teacher", teacher), "Set window=64"),
        (("tiny-block", "teacher.temperature=0.5"), "need a --teacher"),
        (("tiny-calm", "head.temperature=0.5"), "Set teacher.temperature"),
        (("tiny-block", "freeze=*.attention,backbon"), "freeze=backbon matches no parameter"),
        (("tiny-block", "freeze=*"), "nothing to train"),
        (("tiny-block", f"teacher={teacher}"), "as --teacher"),
        (("tiny-block", f"init={teacher}"), "as --init"),
        (("convert-block",), "Give one as --init"),
    ]:
        assert cause in calm.refused("train", *arguments, "--data", data, "--out", tmp_path / "no")
    grid = "tiny-block", "teacher.temperature=1,0.5", "--data", data, "--out", tmp_path / "no"
    assert "need a --teacher" in calm.refused("sweep", *grid)
    assert not (tmp_path / "no").exists()
