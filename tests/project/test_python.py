"""The guide's pages for researchers, with public names alone."""

import re
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import ROOT, losses, random_block, random_calm, random_transformer, reference

import calm_jax
from calm_jax.core.trees import named_arrays

GUIDE = ROOT / "docs" / "guide"


def examples(page):
    return re.findall(r"```python\n(.*?)```", (GUIDE / page).read_text(), re.S)


def run(example):
    exec(example, names := {"__name__": __name__})
    return names


@pytest.mark.parametrize("example", examples("pieces.md"), ids=["loss", "samplers", "cache"])
def test_the_pieces(example):
    run(example)


@pytest.mark.trains
def test_a_loop_of_ones_own_is_the_trainers(calm, data, tmp_path, monkeypatch):
    [script] = examples("own-loop.md")
    assert len(script.splitlines()) <= 40 and not re.search(r"calm_jax\.(_|\w+ import)", script)
    monkeypatch.chdir(tmp_path)
    shutil.copy(data.parent / "counting.jsonl", "corpus.jsonl")
    own = run(script.replace(" steps=1000", " steps=4, window=32"))

    keys = {"steps": 4, "window": 32, "decay_until": 1000, "log_every": 1}
    calm_jax.train_model("tiny-autoencoder", "data", "autoencoder", **keys)
    calm_jax.train_model(
        "tiny-calm", "data", "calm", autoencoder="autoencoder", min_reconstruction=0, **keys
    )
    np.testing.assert_allclose(own["losses"], [x for _, x in losses(tmp_path / "calm")], 1e-5)
    assert calm("eval", "mine", "--data", "data", "--samples", 4) == own["scores"]
    assert calm("generate", "mine", "--prompt", " one")["outputs"][0]["tokens"]


def test_the_guides_muon_orthogonalises_each_layer_and_no_table():
    [line] = re.findall(r"^optimizer = optax.contrib.*", (GUIDE / "own-loop.md").read_text(), re.M)
    config = calm_jax.preset("tiny-transformer", vocab_size=40, width=16, feed_forward=64)
    names, rng = {"optax": optax, "config": config}, np.random.default_rng(0)
    exec(line, names)
    params = nnx.state(calm_jax.init_model(config), nnx.Param)
    grads = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), params)
    optimizer = names["optimizer"]
    updates, _ = jax.jit(optimizer.update)(grads, optimizer.init(params), params)
    updates = named_arrays(updates)
    for table in updates["embedding.weight"], updates["output.weight"]:  # Adam's first is a sign
        np.testing.assert_allclose(np.abs(table), np.abs(table).max(), rtol=1e-2)
    layers = updates["backbone.layers.mlp.down.weight"]
    singular = np.linalg.svd(layers / 1e-2, compute_uv=False)
    assert layers.shape == (2, 64, 16) and 0.6 < singular.min() < singular.max() < 1.3


@pytest.mark.trains
def test_plug_ins_train_generate_and_load(data, tmp_path):
    gaussian, _, *others = examples("extending.md")
    _, backbone, autoencoder = map(run, [gaussian, *others])
    keys = {"latent_size": 8, "window": 32, "warmup": 5, "lr": 2e-2, "steps": 40}
    first, second = tmp_path / "autoencoder", tmp_path / "calm"
    calm_jax.train_model(
        "tiny-paper-autoencoder", data, first, overrides={"model.kind": "linear"}, **keys
    )
    parts = {"backbone.kind": "parallel", "head.kind": "gaussian", "layers": 1, "width": 32}
    calm_jax.train_model(
        "tiny-paper-calm", data, second, autoencoder=first, overrides=parts, **keys
    )
    assert all(losses(run)[-1][1] < 0.8 * losses(run)[0][1] for run in (first, second))

    loaded = calm_jax.load(second)
    assert isinstance(loaded.model.backbone, backbone["ParallelBackbone"])
    assert isinstance(loaded.model.autoencoder, autoencoder["LinearAutoencoder"])
    calm_jax.save(loaded.model, loaded.tokenizer, tmp_path / "saved")
    before, after = (
        calm_jax.generate(one.model, one.tokenizer, " one two", temperature=0.5, max_new_tokens=8)
        for one in (loaded, calm_jax.load(tmp_path / "saved"))
    )
    assert before.outputs == after.outputs and before.outputs[0].draws >= 200


@pytest.mark.parametrize("build", [random_calm, random_block, random_transformer])
def test_models_take_any_leading_axes(build):
    model, tokens = build(), jax.random.randint(jax.random.key(0), (2, 3, 8), 0, 90)
    whole = jax.jit(lambda x: model(x))(tokens)
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.vmap(model)))(tokens), whole, atol=1e-4)


def test_an_autoencoders_loss_takes_a_key():
    model, tokens, key = random_calm().autoencoder, jnp.arange(16).reshape(2, 8), jax.random.key(0)
    by_key, by_draws = (
        jax.jit(model.loss)(tokens, x) for x in (key, model.corruption(key, tokens))
    )
    np.testing.assert_allclose(by_key[0], by_draws[0], rtol=1e-6)


def test_float32_parameters_under_bfloat16_compute():
    folder = reference("energy-k2-gqa") / "calm"
    model = calm_jax.load(folder, dtype="bfloat16", param_dtype="float32").model
    assert {x.dtype.name for x in jax.tree.leaves(nnx.state(model, nnx.Param))} == {"float32"}
    assert jax.eval_shape(model, jnp.zeros((1, 4), int)).dtype == jnp.bfloat16


def test_what_would_be_lost_or_changed_silently_is_refused(tmp_path):
    release = reference("release-1")
    loaded, sizes = calm_jax.load(release / "token"), {"layers": 1, "width": 32, "heads": 2}
    config = calm_jax.preset("tiny-transformer", **sizes, feed_forward=32, rope_theta=5e5)
    with pytest.raises(calm_jax.InputError, match=r"rope_theta is 500000\.0 in the config"):
        calm_jax.train_model(config, release / "prepared", tmp_path, init=release / "token")
    unknown = calm_jax.TrainingBatch(jnp.full((1, 4), 999), jnp.ones((1, 4), bool), jnp.arange(1))
    assert jnp.isnan(jax.jit(calm_jax.training_loss)(loaded.model, unknown, jax.random.key(0)))

    calm_jax.save(loaded.model, loaded.tokenizer, tmp_path)
    with pytest.raises(calm_jax.InputError, match="another tokenizer"):
        calm_jax.save(loaded.model, calm_jax.Tokenizer.train([""], 260), tmp_path)
    loaded.model.adapter = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    with pytest.raises(calm_jax.InputError, match="has adapter"):
        calm_jax.save(loaded.model, loaded.tokenizer, tmp_path)


def test_errors_name_parameters_and_the_commands_spell_them_as_flags(calm, data, tmp_path):
    with pytest.raises(calm_jax.InputError, match="needs `autoencoder`"):
        calm_jax.train_model("tiny-calm", data, tmp_path)
    assert "needs --autoencoder" in calm.refused(
        "train", "tiny-calm", "--data", data, "--out", tmp_path
    )
    package = Path(calm_jax.__file__).parent
    files = [file for file in package.rglob("*.py") if file.parent.name != "cli"]
    assert not [
        file for file in files if re.search(r"(?<![\w-])(?<!tfds build )--[a-z]", file.read_text())
    ]
