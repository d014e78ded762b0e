import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import ROOT, losses, multiplied, optimized
from scipy import special, stats

import calm_jax
from calm_jax.bench.models import random_weights
from calm_jax.heads import LogitHead, LogitHeadConfig
from calm_jax.heads.logit import InOrderHead
from calm_jax.heads.predictor import Upcoming
from calm_jax.io.stored import Stored
from calm_jax.kernels.vocabulary import cross_entropy
from calm_jax.plan.flops import calm_drawing_flops
from calm_jax.sweep.grid import read_cells
from calm_jax.train.config import load_config

CODES = np.sqrt(2) * np.array([[1, 0], [-0.5, 0.75**0.5], [-0.5, -(0.75**0.5)]], np.float32)
BLOCKS = np.array(list(itertools.product(range(3), repeat=2)))
JOINT = np.array([0.35, 0.02, 0.03, 0.02, 0.25, 0.03, 0.02, 0.03, 0.25])  # of the later tokens
SMALL = "width=32", "feed_forward=48", "layers=1", "window=64", "warmup=10", "lr=1e-2"


class Oracle(LogitHead):
    """In place of the network: what the other token's observation says, by Bayes' rule."""

    def _denoise(self, context, observed, signal):
        evidence, joint = observed @ CODES.T, jnp.log(JOINT.reshape(3, 3))
        second = jax.nn.logsumexp(joint + evidence[..., 1, None, :], -1)
        return jnp.stack([second, jax.nn.logsumexp(joint.T + evidence[..., 0, None, :], -1)], -2)

    def _logits(self, scorer):
        return scorer


def head(kind=LogitHead, **options):
    return kind(
        LogitHeadConfig(**options), 8, 3, jnp.asarray(CODES), dtype="float32", rngs=nnx.Rngs(0)
    )


def oracle_counts(draws, **options):
    @jax.jit
    def sample(key):
        oracle = head(Oracle, **options)
        state = oracle.state(jnp.zeros(8), jnp.arange(3))
        return oracle.sample_after(state, jnp.int32(2), key, draws)

    latents = np.asarray(sample(jax.random.key(0)))
    first, second, third = (latents.reshape(draws, 3, 2) @ CODES.T).argmax(-1).T
    assert (first == 2).all()
    return np.bincount(3 * second + third, minlength=9)


@optimized()
def test_with_a_perfect_network_one_step_gives_the_marginals_and_many_the_joint_law():
    table = JOINT.reshape(3, 3)
    independent = np.outer(table.sum(1), table.sum(0)).ravel()
    assert stats.chisquare(oracle_counts(5000, sampling_steps=1), 5000 * independent).pvalue > 1e-3
    many = oracle_counts(5000, sampling_steps=400, signal=3)
    assert stats.chisquare(many, 5000 * JOINT).pvalue > 1e-3
    errors = np.abs(oracle_counts(5000) / 5000 - JOINT).sum(), np.abs(independent - JOINT).sum()
    assert errors[0] < 0.8 * errors[1]


def test_without_a_signal_the_losses_are_those_of_the_law_that_one_step_draws_from():
    targets = np.array(list(itertools.product(range(3), repeat=3)))

    @jax.jit
    def score_and_sample(key):
        model = jax.tree.map(lambda x: 5 * x, head(sampling_steps=1, signal=1e-9))
        state = model.state(jnp.linspace(-1, 1, 8), jnp.array([0, 2, 1]))
        return model.loss(jnp.tile(state, (27, 1)), targets, key), model.sample(state, key, 40_000)

    scores, latents = jax.device_get(score_and_sample(jax.random.key(0)))
    law = np.exp(-np.float64(scores))
    assert law.sum() == pytest.approx(1, abs=1e-5) and law.max() > 2 * law.min()
    tokens = (latents.reshape(-1, 3, 2) @ CODES.T).argmax(-1)
    counts = np.bincount(tokens @ np.array([9, 3, 1]), minlength=27)
    assert stats.chisquare(counts, 40_000 * law / law.sum()).pvalue > 1e-3


def test_with_a_silent_network_the_loss_is_what_the_channel_leaves_unknown():
    @jax.jit
    def both_losses(tokens, key):
        model = head(signal=1.2, samples=20_000)
        model.out = jax.tree.map(jnp.zeros_like, model.out)
        state = model.state(jnp.zeros(8), jnp.arange(3))
        terms = model.terms(state, Upcoming(tokens, tokens), key, None, False)
        first = cross_entropy(*terms.first)
        return first, model.loss(state, tokens, key) - first

    first, later = both_losses(np.array([0, 1, 1]), jax.random.key(0))
    rng = np.random.default_rng(0)
    signal = 1.2 * rng.uniform(-2, 3, (200_000, 1)).clip(0, 1)
    seen = signal * CODES[1] + rng.normal(size=(200_000, 2))
    distances = np.square(seen[:, None] - signal[..., None] * CODES).sum(-1)
    expected = -special.log_softmax(-distances / 2, -1)[:, 1].mean()
    assert (first, later) == pytest.approx((np.log(3), 2 * expected), rel=0.02)


@pytest.mark.parametrize("temperature", [1, 2])
def test_in_order_each_token_is_drawn_from_the_law_that_its_loss_trains(temperature):
    """With K = 3 two steps leave nothing to guess, so the losses are the block's likelihood."""
    targets = np.array(list(itertools.product(range(3), repeat=3)))

    @jax.jit
    def score_and_sample(key):
        built = head(InOrderHead, in_order=True, signal=1e-9, temperature=temperature)
        model = jax.tree.map(lambda x: 5 * x, built)
        state = model.state(jnp.linspace(-1, 1, 8), jnp.array([0, 2, 1]))
        states, nothing = jnp.tile(state, (27, 1)), jnp.zeros((27, 2, 2))
        scorer, table = model._scoring(states, targets, nothing, jnp.full((27, 1, 1), 1e-9))
        later = cross_entropy(scorer / temperature, table, targets[:, 1:]).sum(-1)
        first = -jax.nn.log_softmax(model.first_logits(state))[targets[:, 0]]
        return first + later, model.sample(state, key, 40_000)

    scores, latents = jax.device_get(score_and_sample(jax.random.key(0)))
    law = np.exp(-np.float64(scores))
    assert law.sum() == pytest.approx(1, abs=1e-5)  # so no token reads itself or a later one
    third = law.reshape(3, 3, 3) / law.reshape(3, 3, 3).sum(-1, keepdims=True)
    assert np.ptp(third, axis=1).max() > 0.05  # and the third reads the second
    counts = np.bincount((latents.reshape(-1, 3, 2) @ CODES.T).argmax(-1) @ [9, 3, 1], minlength=27)
    assert stats.chisquare(counts, 40_000 * law / law.sum()).pvalue > 1e-3


def test_in_order_a_token_reads_only_the_observations_before_it():
    model = head(InOrderHead, in_order=True)
    inputs = jax.jacobian(lambda seen: model._inputs(jnp.zeros((2, 8)), seen, jnp.float32(0.5)))
    reads = np.abs(inputs(jnp.ones((2, 2)))).sum((1, 3)) > 0
    assert reads.tolist() == [[False, False], [True, False]]


@pytest.mark.parametrize("changes", [(), ("sampling_steps=5", "rank=24", "blocks=2")])
@pytest.mark.parametrize(("in_order", "size"), [(False, 4), (True, 4), (True, 2)])
def test_a_draws_flops_are_those_of_its_program(changes, in_order, size):
    sizes = {"vocab_size": 2048}
    changes = *changes, f"in_order={in_order}", f"block_size={size}"
    config = load_config("tiny-calm", changes, defaults=sizes).model
    frozen = load_config("tiny-autoencoder", changes[-1:], defaults=sizes).model
    model = random_weights(Stored(config, frozen, {}).template("float32"), 0)
    hidden = np.ones(128 + size * config.head.table_width(128), np.float32)
    traced = jax.make_jaxpr(lambda model: model.draw(hidden, jax.random.key(0), 1))(model)
    assert multiplied(traced.jaxpr) == calm_drawing_flops(config, frozen, 1)


@pytest.fixture(scope="module")
def codes(calm, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("codes")
    coding = "steps=150", "decay_until=150", "window=64", "--data", data
    calm("train", "tiny-autoencoder", *coding, "--out", folder)
    return folder


@pytest.fixture(scope="module")
def runs(calm, data, codes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logit")
    inputs = "--data", data, "--autoencoder", codes, "--out", folder
    calm("train", "tiny-calm", *SMALL, "steps=300", "decay_until=300", *inputs)
    return codes, folder


@pytest.mark.trains
def test_the_guides_head_on_tokens_learns_to_count(calm, data, codes, tmp_path):
    page = (ROOT / "docs" / "guide" / "extending.md").read_text()
    [example] = [x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "TokenHead" in x]
    exec(example, {"__name__": __name__})
    keys = *SMALL, "head.kind=softmax", "steps=100", "decay_until=100"
    calm("train", "tiny-calm", *keys, "--data", data, "--autoencoder", codes, "--out", tmp_path)
    assert losses(tmp_path)[-1][1] < 0.5 * losses(tmp_path)[0][1]
    options = "--prompt", " one two three four five six seven", "--max-new-tokens", 8
    [output] = calm("generate", tmp_path, *options, "--temperature", 0.25)["outputs"]
    assert output["text"] == " eight nine zero one two three four five"
    trained, autoencoder = (calm_jax.load(run).model for run in (tmp_path, codes))
    np.testing.assert_allclose(trained.head.codes[...], autoencoder.codes(), atol=1e-5)


def test_each_part_of_the_latent_is_its_own_tokens_code_and_training_leaves_the_codes(runs):
    autoencoder, model = (calm_jax.load(run).model for run in runs)
    tokens = np.random.default_rng(0).integers(300, size=40)
    parts = np.reshape(autoencoder.encode(tokens).mean, (40, 8))
    np.testing.assert_allclose(parts, model.head.codes[...][tokens], atol=1e-5)
    np.testing.assert_allclose(np.square(parts).mean(-1), 1, atol=1e-5)


def test_the_preset_learns_to_count_and_still_counts_when_compressed(calm, data, runs, tmp_path):
    small = calm("compress", runs[1], "--method", "gptq", "--calibration", data, "--out", tmp_path)
    assert {row["name"]: row for row in small["layers"]}["head"]["output_error"] > 0
    options = "--prompt", " one two three four five six seven", "--max-new-tokens", 8
    for model, way in (runs[1], "--exact"), (tmp_path, "--by-token"):
        [output] = calm("generate", model, *options, "--temperature", 0.25, way)["outputs"]
        assert output["text"] == " eight nine zero one two three four five"


def test_the_autoencoder_is_exported_in_the_originals_shape(calm, runs, tmp_path):
    calm("export", runs[0], "--format", "original", "--out", tmp_path)
    ours, theirs = calm_jax.load(runs[0]).model, calm_jax.load(tmp_path).model
    assert not theirs.config.per_token
    rng = np.random.default_rng(0)
    tokens, latents = rng.integers(300, size=400), rng.normal(size=(50, 32))
    np.testing.assert_allclose(theirs.encode(tokens), ours.encode(tokens), atol=1e-4)
    np.testing.assert_allclose(theirs.logits(latents), ours.logits(latents), atol=1e-3)
    refusal = calm.refused("export", runs[1], "--format", "original", "--out", tmp_path / "calm")
    assert "head.kind=logit" in refusal


def test_a_token_model_converts_to_the_preset(calm, data, runs, tmp_path):
    calm("train", "tiny-transformer", *SMALL, "steps=2", "--data", data, "--out", tmp_path / "base")
    inputs = "--init", tmp_path / "base", "--autoencoder", runs[0], "--data", data
    calm("train", "tiny-calm", "window=64", "steps=2", *inputs, "--out", tmp_path / "calm")
    config = calm_jax.load(tmp_path / "calm").model.config
    assert config.head.kind == "logit" and config.backbone.width == 32


def test_settings_that_a_preset_does_not_fit_are_refused(calm, data, tmp_path):
    for name, change in (
        ("tiny-calm", "block_size=1"),
        ("tiny-calm", "solver=midpoint"),
        ("tiny-autoencoder", "latent_size=10"),
    ):
        assert name.replace("tiny", "tiny-flow") in calm.refused(
            "train", name, change, "--data", data, "--out", tmp_path
        )
    assert "tiny-flow-calm" in calm.refused("sweep", "tiny-calm", "block_size=4,1", "--dry-run")
    assert "no model.head.rank" in calm.refused("plan", "tiny-calm", "rank=8", "head.kind=flow")
    joint = load_config("tiny-flow-autoencoder").model
    with pytest.raises(calm_jax.InputError, match=r"per_token=true.*tiny-flow-calm"):
        load_config("tiny-calm", autoencoder=joint)
    per_token = dataclasses.replace(joint, per_token=True)
    assert load_config("tiny-calm", autoencoder=per_token).model.head.kind == "logit"
    with pytest.raises(calm_jax.InputError, match="per_token=true"):
        load_config(
            "calm-s", ["head.kind=logit", "token_loss=1", "first_token=true"], autoencoder=joint
        )


@pytest.mark.parametrize(
    ("name", "others", "latent_sizes"),
    [
        ("tiny-calm", [], [16, 32, 64]),
        ("tiny-calm", ["head.kind=flow"], [16, 32, 64]),
        ("hour-calm", [], [32, 64, 128]),
        ("tiny-calm", ["latent_size=24"], [24, 24, 24]),
        ("tiny-paper-calm", [], [32, 32, 32]),
    ],
)
def test_a_tokens_own_code_keeps_its_size_as_k_changes(name, others, latent_sizes):
    cells = read_cells(name, ["block_size=2,4,8", *others])
    assert [cell.model.resolve().model.latent_size for cell in cells] == latent_sizes
    assert [cell.autoencoder.resolve().model.latent_size for cell in cells] == latent_sizes


@pytest.mark.trains
@optimized()
def test_tokens_that_the_text_lacks_get_a_code_too(calm, data, tmp_path):
    """The text has ten words, and the vocabulary 300 entries."""
    calm("train", "tiny-autoencoder", "window=64", "--data", data, "--out", tmp_path)
    model = calm_jax.load(tmp_path).model
    tokens = np.arange(4 * model.config.vocab_size) % model.config.vocab_size
    np.testing.assert_array_equal(model.decode(model.encode(tokens).mean).ravel(), tokens)
