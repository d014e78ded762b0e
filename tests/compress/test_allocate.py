import itertools
import json

import jax
import numpy as np
import pytest
from helpers import hugging_face_folder, reference
from safetensors.numpy import load_file, save_file

import calm_jax
from calm_jax.compress.allocate import Allocator, spend
from calm_jax.io.stored import Stored
from calm_jax.weights import Dense

TEXT = "def f(x):\n    return [y + 1 for y in x if y]\n" * 20


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hugging_face_folder("llama3", tmp_path_factory.mktemp("m"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)
    return path


def test_the_residual_of_the_first_order_model_is_quadratic():
    rng = np.random.default_rng(0)
    q, (k, v, dk, dv) = rng.normal(size=(5, 6, 8)), rng.normal(size=(4, 5, 2, 8))
    causal = np.tri(5, dtype=bool)

    def attend(k, v):
        scores = np.einsum("nhd,thd->hnt", q, k.repeat(3, 1)) / 8**0.5
        weights = np.exp(scores) * causal
        return np.einsum("hnt,thd->nhd", weights / weights.sum(-1, keepdims=True), v.repeat(3, 1))

    residuals = []
    for size in (0.1, 0.01, 0.001):
        predicted = calm_jax.attention_error(q, k, v, size * dk, size * dv, visible=causal)
        change = attend(k + size * dk, v + size * dv) - attend(k, v)
        residuals.append(np.linalg.norm(change - predicted))
    np.testing.assert_allclose(-np.diff(np.log10(residuals)), 2, atol=0.02)


@pytest.mark.parametrize("total", range(8, 17))
def test_greedy_spending_is_the_optimum_while_every_upgrade_is_one_bit(total):
    weights = np.random.default_rng(total).uniform(0.1, 3, (2, 2))
    choices = [bits for bits in itertools.product((2, 3, 4), repeat=4) if sum(bits) <= total]
    best = min(choices, key=lambda bits: weights.ravel() @ 4.0 ** -np.array(bits))
    assert tuple(spend(weights, total).ravel()) == best


def test_the_rivals_spend_the_same_bytes(calm, llama, tmp_path):
    def allocate(method, budget):
        options = "--method", method, "--budget", budget, "--out", tmp_path / "kv.json"
        return calm("allocate", llama, *options)

    fixed = allocate("fixed", "K4V2")
    swapped, norm = allocate("swapped", 3), allocate("norm", f"{fixed['cache_bytes']}B")
    assert (fixed["bits"], swapped["bits"]) == ([[4, 2]] * 2, [[2, 4]] * 2)
    planned = calm("plan", llama, "--kv", tmp_path / "kv.json", "--dtype", "float32")
    assert norm["cache_bytes"] == swapped["cache_bytes"] == planned["cache_bytes"]
    assert allocate("norm", f"{fixed['cache_bytes'] - 1}B")["cache_bytes"] < fixed["cache_bytes"]

    stored = load_file(llama / "model.safetensors")
    names = [f"model.layers.{i}.self_attn.{x}_proj.weight" for i in range(2) for x in "kv"]
    largest = np.argmax([np.square(stored[name].astype(float)).sum() for name in names])
    assert np.ravel(allocate("norm", 2.25)["bits"]).tolist() == (2 + np.eye(4)[largest]).tolist()


def test_norm_keeps_the_order_of_more_than_ten_layers():
    backbone = calm_jax.BackboneConfig(layers=12, width=4, feed_forward=4, heads=1)
    template = Stored(calm_jax.TransformerConfig(vocab_size=4, backbone=backbone), None, {})
    model = jax.tree.map(lambda x: np.ones(x.shape, np.float32), template.template("float32"))
    for index, layer in enumerate(model.backbone.layers):
        layer.attention.keys.weight = Dense(np.full((4, 4), index, np.float32))
    norms = Allocator(model, calm_jax.CacheFormat(), 64).norm()
    np.testing.assert_array_equal(norms[:, 0], [[16 * index**2, 16] for index in range(12)])


def test_sensitivity_gives_the_bits_to_values_when_attention_ignores_the_keys(
    calm, llama, text, tmp_path
):
    folder = hugging_face_folder("llama3", tmp_path, max_position_embeddings=512)
    stored = load_file(folder / "model.safetensors")
    stored = {name: x * x.dtype.type("q_proj" not in name) for name, x in stored.items()}
    save_file(stored, folder / "model.safetensors")
    options = "--budget", 3, "--calibration", text, "--window", 128, "--out", tmp_path / "kv.json"
    assert calm("allocate", folder, *options)["bits"] == [[2, 4]] * 2

    errors = calm("allocate", llama, *options[2:], "--budget", 8)["errors"]
    np.testing.assert_allclose(errors["first_order"], errors["measured"], rtol=0.02)
    np.testing.assert_allclose(errors["predicted"], errors["measured"], rtol=0.5)
    assert (tmp_path / "kv.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "kv.json").read_text())["bits"] == [[8, 8]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--budget", 3), "needs text"),
        (("--budget", 64, "--method", "fixed"), "A size has a unit"),
        (("--budget", "1KiB", "--method", "fixed"), "at two bits"),
        (("--budget", "k4v2-r128", "--method", "fixed"), "Make them agree"),
        (("--budget", 3, "--length", 513, "--method", "fixed"), "context of 512"),
        (("--budget", "plenty", "--method", "fixed"), "Cannot read --budget"),
        (("--budget", 3, "--calibration", "TEXT", "--window", 64), "fewer than 65 tokens"),
    ],
)
def test_a_bad_allocation_is_named(calm, llama, text, tmp_path, options, message):
    options = [text if word == "TEXT" else word for word in options]
    assert message in calm.refused("allocate", llama, *options, "--out", tmp_path / "kv.json")
    assert not list(tmp_path.iterdir())


def test_allocate_overwrites_no_other_file(calm, llama):
    options = "--budget", 3, "--method", "fixed", "--out", llama / "config.json"
    assert "is no allocation" in calm.refused("allocate", llama, *options)


def test_plan_gives_the_bytes_that_generation_allocates(calm, llama):
    prompt = TEXT[:150]
    length = len(calm_jax.load(llama).tokenizer.encode(prompt))
    shared = "--kv", "k3v2", "--dtype", "bfloat16"
    made = calm("generate", llama, *("--prompt", prompt) * 3, "--max-new-tokens", 40, *shared)
    shared += "--prompt-length", length, "--length", length + 40, "--batch-size", 3
    for spare, fit in ((0, 3), (-1, 2)):
        planned = calm("plan", llama, *shared, "--kv-budget", made["cache_bytes"] + spare)
        assert (planned["cache_bytes"], planned["attempts_that_fit"]) == (made["cache_bytes"], fit)


def test_eval_reads_calm_through_the_cache(calm, text):
    model = reference("energy-k2-gqa") / "calm"
    options = "--data", text, "--window", 32, "--max-windows", 4
    exact = calm("eval", model, *options)
    status, out, err = calm.run("eval", model, *options, "--kv", "k2v2", "--json")
    assert (status, json.loads(out)["collision"]) == (0, exact["collision"])
    assert "changes nothing" in err
    coarse = calm("eval", model, *options, "--kv", "k2v2-tokenwise")
    assert coarse["collision"] != exact["collision"]


def test_bench_counts_the_bytes_of_each_format(calm):
    sizes = "--lengths", 256, "--batch-size", 1, "--repeats", 1, "--dtype", "bfloat16"
    dense, packed = calm("bench", "attention", *sizes, "--kv", "k4v2")["rows"][:2]
    assert dense["bytes"] == 256 * 2 * 3 * 64 * 2
    # Three bits a number, one more for the headers, and 64 exact positions. Then int32s: a table
    # of 8 pages, the length, and the 2 exact pages of the keys and of the values.
    assert packed["bytes"] == dense["bytes"] // 4 + dense["bytes"] // 4 + 4 * (8 + 1 + 2 * 2)
    assert packed["speedup"] == dense["seconds"] / packed["seconds"]


def test_a_head_of_zeros_gives_its_bits_to_the_other(calm, text, tmp_path):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    folder = hugging_face_folder("llama3", tmp_path, max_position_embeddings=512, **heads)
    stored = load_file(folder / "model.safetensors")
    for name in (name for name in stored if "v_proj" in name or "k_proj" in name):
        stored[name][: len(stored[name]) // 2] = 0
    save_file(stored, folder / "model.safetensors")
    out = tmp_path / "kv.json"
    options = "--budget", "k3v3", "--calibration", text, "--window", 128, "--out", out
    whole = calm("allocate", folder, *options)
    for method in "norm", "sensitivity":
        split = calm("allocate", folder, *options, "--by-head", "--method", method)
        assert [layer[0] for layer in split["bits"]] == [[2, 2]] * 2
        assert (split["mean_bits"], split["cache_bytes"]) == (3, whole["cache_bytes"])
    assert sum(split["errors"]["measured"]) < sum(whole["errors"]["measured"]) / 2
    planned = calm("plan", folder, "--kv", out, "--dtype", "float32")
    assert planned["cache_bytes"] == whole["cache_bytes"]
