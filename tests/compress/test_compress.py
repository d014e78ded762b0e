"""`calm compress`, and the other commands on what it writes."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    SMOL,
    hugging_face_folder,
    needs_hub,
    reference,
    relative_error,
    shared,
    write_jsonl,
)

import calm_jax
from calm_jax.core.trees import resident_bytes
from calm_jax.io.load import locate, read_stored
from calm_jax.io.tensors import read_tensors
from calm_jax.kernels.native import library
from calm_jax.sample.engine import _digest
from calm_jax.weights import Dense, Packed

METHODS = "lossless", "dfloat11", "rtn", "gptq", "awq"
MANIFEST, TENSORS = "calm-compressed.json", "model.safetensors"


def llama(parent, layers=2, vocab_size=99, **replaced):
    """In bfloat16, with two query heads for one KV head and few shapes to compile for."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "vocab_size": vocab_size}
    folder = hugging_face_folder("llama3", parent, **sizes, num_hidden_layers=layers)
    rng, tensors = np.random.default_rng(0), {}
    for name, old in read_tensors(folder).items():
        shape = (32 if "k_proj" in name or "v_proj" in name else 64, 64)[: old.ndim]
        shape = (vocab_size, 64) if "embed" in name else shape
        if f"layers.{layers}" not in name:
            tensors[name] = rng.normal(old.ndim == 1, 0.1, shape).astype(jnp.bfloat16)
    safetensors.numpy.save_file(tensors | replaced, folder / TENSORS)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def text(source):
    rows = np.random.default_rng(0).integers(96, size=(8, 63))
    return write_jsonl(source.parent / "text.jsonl", [" ".join(f"w{i}" for i in r) for r in rows])


@pytest.fixture(scope="module")
def compressed(calm, source, text):
    """The summary for a method, whose folder is written when it is first asked for."""
    summaries = {}

    def compress(method):
        if method not in summaries:
            options = ["--calibration", text, "--window", 64] if method in METHODS[3:] else []
            out = source.parent / method
            summaries[method] = calm("compress", source, "--method", method, *options, "--out", out)
        return source.parent / method, summaries[method]

    return compress


def same_bits(first, second):
    first, second = (read_stored(folder).expanded().arrays for folder in (first, second))
    assert first.keys() == second.keys()
    return all(first[name].tobytes() == second[name].tobytes() for name in first)


def matrices(model):
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, Dense | Packed))
    return [node for node in nodes if isinstance(node, Dense | Packed)]


@pytest.mark.parametrize("method", METHODS)
def test_the_summary_counts_what_is_on_the_disk_and_on_the_device(source, compressed, method):
    folder, summary = compressed(method)
    files = [path for path in folder.iterdir() if not path.name.startswith(("token", "gen", "."))]
    assert summary["bytes"] == sum(path.stat().st_size for path in files)
    assert summary["original_bytes"] == sum(t.nbytes for t in read_tensors(source).values())
    model = calm_jax.load(folder).model
    assert summary["resident_bytes"] == resident_bytes(model)
    assert resident_bytes(model) == sum(np.asarray(a).nbytes for a in jax.tree.leaves(model))
    assert all(isinstance(weight, Packed) for weight in matrices(model))
    assert (summary["dense"], summary["dense_vectors"]["count"]) == ({}, 5)
    before, after = (read_stored(path).expanded().unstacked() for path in (source, folder))
    names = [name for name in before if ".layers.1." in name and before[name].ndim == 2]
    error = relative_error(
        *(np.concatenate([its[n] for n in names], None) for its in (after, before))
    )
    [layer] = [row for row in summary["layers"] if row["name"] == "backbone.layers.1"]
    assert layer["weight_error"] == pytest.approx(error, rel=1e-3)
    assert error == 0 if method in METHODS[:2] else 0 < error < 0.2


def test_lossless_coding_leaves_perplexity_as_it_was(calm, source, compressed, text):
    folder, _ = compressed("lossless")
    options = "--data", text, "--metric", "perplexity", "--window", 64
    ours, theirs = (calm("eval", path, *options)["perplexity"] for path in (folder, source))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_calibration_lowers_the_error_of_the_whole_model(source, compressed):
    tokens, run = np.random.default_rng(1).integers(96, size=(8, 64)), jax.jit(lambda m, t: m(t))

    def states(folder):
        return run(read_stored(folder).expanded().model("float32"), tokens)

    rtn, gptq, awq = (relative_error(states(compressed(m)[0]), states(source)) for m in METHODS[2:])
    assert max(gptq, awq) < rtn


@pytest.mark.parametrize("method", METHODS[:2])
def test_every_bit_pattern_survives_the_command(calm, tmp_path, method):
    table = np.random.default_rng(0).normal(size=(2**14, 64)).astype(jnp.bfloat16)
    table.view(np.uint16)[:1024] = np.arange(2**16).reshape(1024, 64)
    source = llama(tmp_path, 1, len(table), **{"model.embed_tokens.weight": table})
    summary = calm("compress", source, "--method", method, "--out", tmp_path / "out")
    assert list(summary["dense"]) == (["embedding.weight"] if method == "dfloat11" else [])
    assert same_bits(source, tmp_path / "out")


def test_dfloat11_as_it_is_published_is_read(source, compressed, tmp_path):
    """It has no manifest of ours, a file for each layer, and one pattern for all the layers."""
    folder = shutil.copytree(compressed("dfloat11")[0], tmp_path / "published")
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_text())
    (folder / MANIFEST).unlink()
    del config["checksums_file"]
    layer = {name: tensors.pop(name) for name in list(tensors) if ".layers.1." in name}
    safetensors.numpy.save_file(tensors, folder / TENSORS)
    safetensors.numpy.save_file(layer, folder / "model_layers_1.safetensors")
    patterns = config["dfloat11_config"]["pattern_dict"]
    config["dfloat11_config"]["pattern_dict"] = {
        r"model\.layers\.\d+": patterns[r"model\.layers\.0"],
        r"model\.embed_tokens": [],
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert same_bits(source, folder)


@pytest.mark.parametrize("method", METHODS[:3])
def test_a_damaged_file_is_refused_by_name(calm, compressed, tmp_path, method):
    folder = shutil.copytree(compressed(method)[0], tmp_path / "copy")

    def refused(name, change):
        whole = (folder / name).read_bytes()
        (folder / name).write_bytes(change(whole))
        assert name in "".join(calm.refused("generate", folder, "--prompt", "w1").split())
        (folder / name).write_bytes(whole)

    def flip(place):
        return lambda whole: whole[:place] + bytes([whole[place] ^ 1]) + whole[place:][1:]

    for name in TENSORS, MANIFEST:
        size = (folder / name).stat().st_size
        refused(name, lambda whole: whole[: len(whole) // 2])
        for place in np.linspace(0, size - 2, 12, dtype=int):
            refused(name, flip(place))
    if method == "dfloat11":
        refused("config.json", lambda whole: whole.replace(b"k_proj", b"v_proj"))
    refused("tokenizer.json", lambda whole: whole.replace(b'"w5"', b'"w%"'))
    (folder / TENSORS).unlink()
    assert "missing" in calm.refused("generate", folder, "--prompt", "w1")
    (folder / MANIFEST).unlink()
    assert MANIFEST in calm.refused("generate", folder, "--prompt", "w1")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method gptq", "--calibration"),
        ("--method rtn --calibration text.txt", "reads no text"),
        ("--method lossless --bits 4", "keeps every bit"),
        ("--method rtn --bits 5", "not 5"),
        ("--method rtn --group-size 48", "multiple of 32"),
        ("--method rtn --keep head", "matches no matrix"),
        ("--method awq --calibration absent.txt", "absent.txt"),
        ("--method lossless", "--dtype bfloat16"),
        ("--method dfloat11", "--dtype bfloat16"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(calm, tmp_path, options, cause):
    source = hugging_face_folder("llama3", tmp_path)  # in float32
    assert cause in calm.refused("compress", source, *options.split(), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_is_never_overwritten(calm, source):
    assert "holds the model that is read" in calm.refused(
        "compress", source, "--method", "rtn", "--out", source
    )


def test_the_printed_summary_names_what_stayed_dense(calm, source, tmp_path):
    _, out, _ = calm.run(
        "compress", source, "--method", "rtn", "--keep", "*.down", "--out", tmp_path
    )
    assert "Dense: backbone.layers.1.mlp.down.weight, since --keep names it" in out
    model = calm_jax.load(tmp_path, dtype="float32").model  # or the two would be packed bfloat16
    assert sum(isinstance(w, Dense) for w in matrices(model)) == 2


def test_calm_is_compressed_with_its_head_and_decoder(calm, text, tmp_path):
    source, out = reference("energy-k2-gqa") / "calm", tmp_path / "out"
    options = "--method", "gptq", "--bits", 8, "--calibration", text, "--window", 16
    # Each shape of matrix takes a second to compile for.
    kept = "backbone", "compressor", "autoencoder.encoder", "*.gate", "*.up", "*.down"
    options += tuple(word for pattern in kept for word in ("--keep", pattern))
    summary = calm("compress", source, *options, "--windows", 4, "--out", out)
    rows = {row["name"]: row for row in summary["layers"]}
    for name in "head", "autoencoder.decoder":
        assert 0 < rows[name]["output_error"] < 0.01
    hidden = np.random.default_rng(0).normal(size=(6, read_stored(source).config.backbone.width))
    sample = jax.jit(lambda model: model.head.sample(jnp.asarray(hidden), jax.random.key(0), 2))
    ours, theirs = (sample(calm_jax.load(path).model) for path in (out, source))
    assert 0 < relative_error(ours, theirs) < 0.05


def assert_same_outputs(outputs, others):
    for one, other in zip(outputs, others, strict=True):
        within_rounding = pytest.approx(other["log_probabilities"], abs=1e-2)
        assert one == other | {"log_probabilities": within_rounding}


def test_offloading_changes_no_token_and_frees_the_layers(calm, compressed, tmp_path):
    folder, summary = compressed("rtn")
    options = "--prompt", "w1 w2", "--max-new-tokens", 8
    offloaded = calm("generate", folder, *options, "--offload")["outputs"]
    calm("export", folder, "--format", "hf", "--out", tmp_path)
    assert_same_outputs(offloaded, calm("generate", tmp_path, *options)["outputs"])
    embedding = summary["layers"][-1]
    assert resident_bytes(calm_jax.load(folder, offload=True).model) == embedding["bytes"] + 4 * 64


def test_bfloat16_weights_keep_their_size_and_their_tokens(calm, source, text):
    model = calm_jax.load(source, param_dtype="bfloat16", for_decoding=True).model
    assert resident_bytes(model) == sum(t.nbytes for t in read_tensors(source).values())
    wide = "--weight-dtype", "float32"
    drawing = "generate", source, "--prompt", "w1 w2", "--max-new-tokens", 8
    assert_same_outputs(calm(*drawing, *wide)["outputs"], calm(*drawing)["outputs"])
    scoring = "eval", source, "--data", text, "--metric", "perplexity", "--window", 64
    assert calm(*scoring, *wide)["perplexity"] == pytest.approx(calm(*scoring)["perplexity"])


@pytest.mark.parametrize("for_decoding", [False, True])
def test_a_bfloat16_checkpoint_stays_so_by_default(source, tmp_path, for_decoding):
    stored, norms = sum(t.nbytes for t in read_tensors(source).values()), 5 * 64
    model = calm_jax.load(source, for_decoding=for_decoding).model
    assert resident_bytes(model) == stored + 2 * norms
    assert resident_bytes(calm_jax.load(source, dtype="float32").model) == 2 * stored
    batch = calm_jax.TrainingBatch(np.ones((1, 4), int), np.ones((1, 4), bool), np.arange(1))
    with pytest.raises(calm_jax.InputError, match='param_dtype="float32"'):
        calm_jax.training_loss(model, batch, jax.random.key(0))

    # One matrix that bfloat16 would round keeps them all wide.
    mixed = llama(tmp_path, **{"model.layers.0.mlp.up_proj.weight": np.full((64, 64), 0.1, "f")})
    assert resident_bytes(calm_jax.load(mixed, for_decoding=for_decoding).model) == 2 * stored


@pytest.mark.parametrize("method", ["lossless", "rtn"])
def test_a_bank_knows_its_weights_however_they_are_laid_out(compressed, monkeypatch, method):
    """So one that was begun on another processor, or without the CPU kernels, resumes."""
    folder, _ = compressed(method)
    tiled = calm_jax.load(folder).model
    monkeypatch.setattr(library, "runs_on", lambda device=None: False)
    plain = jax.tree.leaves(calm_jax.load(folder).model)
    expected = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in plain))
    assert _digest(tiled, widened=False) == expected.hexdigest()[:12]


def test_bfloat16_weights_are_the_same_without_the_cpu_kernels(source, monkeypatch):
    def digest():
        model = calm_jax.load(source, param_dtype="bfloat16", for_decoding=True).model
        return _digest(model, widened=False)

    with_kernels = digest()
    monkeypatch.setattr(library, "runs_on", lambda device=None: False)
    assert digest() == with_kernels


ON_ONE_CORE = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np
from calm_jax.compress.moments import Recorder
from calm_jax.weights import Dense

recorder, x = Recorder(), np.random.default_rng(0).integers(-3, 4, (2, 2048, 512)).astype("f")
module = recorder.tapped({name: Dense(jax.numpy.eye(512)) for name in "ab"}, "ab")
run = jax.jit(lambda m, x: jax.lax.map(lambda x: [m["a"].matmul(x + i) for i in (0, 1)], x))
for _ in range(10):
    jax.block_until_ready(run(module, x))
moments, rows = recorder.collect(), np.reshape([x, x + 1], (-1, 512))
assert list(moments) == ["a"]
np.testing.assert_array_equal(moments["a"].gram, 10 * rows.T @ rows)
np.testing.assert_array_equal(moments["a"].magnitudes, 10 * abs(rows).sum(0))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_calibration_sums_its_moments_on_a_single_core():
    subprocess.run([sys.executable, "-c", ON_ONE_CORE], check=True, timeout=120)


def test_the_benchmark_reports_every_form(calm, source):
    options = "--offload", "--batch-size", 1, "--steps", 2, "--repeats", 1
    options += "--weight-dtype", "float32"  # a CPU would keep the stored bfloat16
    dense, offloaded = calm("bench", "weights", source, *options)["rows"]
    assert dense["resident_bytes"] == 4 * sum(t.size for t in read_tensors(source).values())
    assert offloaded["resident_bytes"] == 4 * (99 + 1) * 64
    assert dense["tokens_per_second"] == pytest.approx(2 / dense["seconds"])


@needs_hub
@pytest.mark.parametrize(("method", "share"), [("lossless", 0.73), ("dfloat11", 0.69)])
def test_smollm2_is_smaller_and_unchanged(calm, tmp_path, method, share):
    summary = calm("compress", SMOL, "--method", method, "--out", tmp_path)
    assert summary["bytes"] <= share * 2 * 134_515_008
    assert same_bits(locate(SMOL), tmp_path)


@needs_hub
@pytest.mark.skipif(not os.environ.get("CALM_TEST_CALIBRATION"), reason="takes several minutes")
def test_smollm2_is_better_calibrated_than_rounded(calm, tmp_path):
    lines = shared("data/wikitext/wikitext_document_level-test.json").read_text().splitlines(True)
    (unseen := tmp_path / "unseen.jsonl").write_text("".join(lines[:31]))
    (seen := tmp_path / "seen.jsonl").write_text("".join(lines[31:]))

    def perplexity(method, *options):
        calm("compress", SMOL, "--method", method, *options, "--out", tmp_path / method)
        protocol = "--metric", "perplexity", "--window", 512, "--max-windows", 8
        return calm("eval", tmp_path / method, "--data", unseen, *protocol)["perplexity"]

    baseline = perplexity("rtn")
    for method in "gptq", "awq":
        assert perplexity(method, "--calibration", seen, "--windows", 8) < baseline
