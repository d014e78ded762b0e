import json

import jax
import numpy as np
import pytest
import yaml
from flax import nnx
from helpers import SMALL_CALM, hugging_face_folder, python, reference

import calm_jax
from calm_jax._util.config import from_dict
from calm_jax.bench.decoding import LLAMA_8B, QWEN_1_5B, random_model
from calm_jax.bench.inference import EvaluationJob, GenerationJob
from calm_jax.bench.models import Subject
from calm_jax.bench.roofline import Roofline, Work
from calm_jax.core.trees import named_arrays, resident_bytes
from calm_jax.decode.sampler import Sampler
from calm_jax.io.stored import array_shapes
from calm_jax.kernels.timing import interleave
from calm_jax.layers.config import BackboneConfig
from calm_jax.models import TransformerConfig

pytestmark = pytest.mark.kernels

CALM = reference("energy-k2-gqa") / "calm"


@pytest.fixture(autouse=True)
def small_roofline(monkeypatch):
    monkeypatch.setattr("calm_jax.bench.roofline._ON_CPU", (64, 2**16))


def test_rivals_take_turns_and_the_first_round_does_not_count():
    calls, times = [], iter([100, 100, 3, 10, 1, 30, 2, 20])
    timers = {name: lambda name=name: calls.append(name) or next(times) for name in "ab"}
    result = interleave(timers, 3)
    assert "".join(calls) == "abababab"
    assert result["b"] == {"seconds": 20, "min_seconds": 10, "max_seconds": 30}


def test_each_part_is_bound_by_the_slower_of_arithmetic_and_memory():
    assert Roofline(10, 2).least_seconds([Work(100, 4), Work(10, 8, times=3)]) == 10 + 12


def test_a_training_step(calm):
    [row] = calm("bench", "train", *SMALL_CALM, "vocab_size=50", "--batch-size", 2)["rows"]
    planned = calm("plan", *SMALL_CALM, "vocab_size=50", "--topology", "v5e-4")
    assert row["flops_per_device"] == 2 * 64 * planned["train_flops_per_token"]
    assert row["tokens_per_second"] == pytest.approx(2 * 64 / row["seconds"])
    assert row["peak_bytes"] > 12 * planned["parameters"]


def test_generation_varies_one_setting_at_a_time(calm, tmp_path):
    config, plot = tmp_path / "token.yaml", tmp_path / "plot.png"
    config.write_text("base: tiny-transformer\nmodel: {vocab_size: 50, backbone: {layers: 1}}")
    settings = "--context", "8,16", "--temperature", "1,1/2", "--max-new-tokens", 4
    rows = calm("bench", "generate", config, CALM, *settings, "--plot", plot)["rows"]
    assert [(r["context"], r["temperature"]) for r in rows[::2]] == [(8, 1), (16, 1), (8, 0.5)]
    assert rows[1]["speedup"] == pytest.approx(rows[0]["seconds"] / rows[1]["seconds"])
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "multiple of the block" in calm.refused("bench", "generate", CALM, "--context", 7)
    assert ".png" in calm.refused("bench", "generate", CALM, "--plot", tmp_path)
    assert "holds" in calm.refused("bench", "generate", CALM, "--context", 10**6)
    assert "autoencoder" in calm.refused("bench", "generate", CALM.parent / "autoencoder")


def test_the_least_costs_are_those_of_the_weights_that_each_step_meets():
    sizes = "vocab_size: 50, backbone: {layers: 1, width: 16, feed_forward: 24, heads: 2}"
    config = from_dict(TransformerConfig, yaml.safe_load(f"{{{sizes}}}"))
    subject = Subject("token", config.build(dtype="float32", rngs=nnx.Rngs(0)).unstacked(), None)
    layer, table, attending = 4 * 16 * 16 + 3 * 16 * 24, 16 * 50, 2 * 16
    prompts = np.arange(2 * 8, dtype=np.int32).reshape(2, 8)
    prompt, read, draw = GenerationJob(subject, prompts, 4, Sampler()).costs
    assert prompt == (8 * 2 * (layer + 4 * attending), 4 * (layer + 3 * 16), 2)
    cached = 2 * 10 * 2 * 16 * 4  # two sequences of ten positions, on average
    assert read == (2 * 2 * (layer + 10 * attending), prompt.bytes + cached, 3)
    assert draw == (2 * 2 * table, 4 * table, 4)
    # Both samples share a position's state and logits, and each goes on for three tokens.
    [scoring] = EvaluationJob(subject, np.zeros((1, 12), np.int32), 2).costs
    assert scoring.flops == 8 * (1 + 2 * 3) * 2 * (layer + 4 * attending + table)


def test_evaluation_prints_its_conditions(calm):
    status, out, err = calm.run("bench", "eval", CALM, "--window", 8, "--prompt", "w1 w2")
    assert status == 0, err
    assert all(words in out for words in ("on cpu", "GFLOP/s", "Range", "Compiling"))


def test_every_kernel_has_a_plain_rival(calm):
    rows = calm("bench", "kernels", "--rows", 4, "--width", 128, "--vocab-size", 50)["rows"]
    firsts = {row["work"]: row for row in reversed(rows)}
    assert {row["form"] for row in firsts.values()} == {"plain", "dense", "xla"}
    assert all(r["speedup"] == firsts[r["work"]]["seconds"] / r["seconds"] for r in rows)
    assert {"lossless xla", "4 bits xla", "dfloat11"} < {row["form"] for row in rows}


def test_one_failure_does_not_end_the_others(calm, monkeypatch):
    works = ["energy-loss --positions 0", "energy-loss --positions 2 --targets 2"]
    monkeypatch.setattr("calm_jax.cli.bench._EVERY", works)
    status, out, _ = calm.run("bench", "all", "--json")
    result = json.loads(out)
    assert (status, result["failed"], list(result["results"])) == (1, works[:1], works[1:])


@pytest.mark.parametrize("family", ["calm", "token"])
def test_the_layout_for_decoding_changes_no_token(family, tmp_path):
    path = CALM if family == "calm" else hugging_face_folder("llama3", tmp_path)
    plain, fast = (calm_jax.load(path, for_decoding=flag) for flag in (False, True))
    first, second = (calm_jax.generate(x.model, x.tokenizer, "w1 w2 w3") for x in (plain, fast))
    assert first.outputs == second.outputs
    if jax.default_backend() == "cpu":
        name = "backbone.layers.0.mlp.up.weight"
        before, after = (named_arrays(loaded.model)[name] for loaded in (plain, fast))
        np.testing.assert_array_equal(before.T, after)


def test_a_second_generate_compiles_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", raising=False)
    script = """
import collections, sys
from calm_jax.cli import app, set_library_defaults
set_library_defaults()
import jax
events = collections.Counter()
jax.monitoring.register_event_listener(lambda name, **_: events.update([name.split("/")[-1]]))
app(sys.argv[1:], standalone_mode=False)
print(events["compile_requests_use_cache"], events["cache_hits"])
"""
    first, second = (
        python("-c", script, "generate", CALM, "--prompt", *rest).split()[-2:]
        for rest in (["w1 w2 w3"], ["w4 w5 w6 w7 w8 w9", "--seed", 1])
    )
    assert int(first[0]) > int(first[1])
    assert second[0] == second[1] == first[0]


def test_the_gpu_command_runs_to_its_end_at_small_sizes(calm, tmp_path, monkeypatch):
    monkeypatch.setattr("calm_jax.bench.device_report._WEIGHTS", ("lossless",))
    monkeypatch.setattr("calm_jax.bench.device_report._CACHES", ("k4v2",))
    status, out, err = calm.run("bench", "gpu", "--small", "--out", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert status == 0 and not report["failed"] and report["kernels"]["ok"], out + err
    assert len(report["summary"]) == 9 and all(name in out for name in report["summary"])
    assert min(report["summary"].values()) > 0
    rows = report["formats"]["rows"]
    formats = ("bfloat16", "exact"), ("lossless", "exact"), ("bfloat16", "k4v2")
    assert [(r["weights"], r["kv"], r["batch_size"]) for r in rows] == [
        (*both, attempts) for both in formats for attempts in (1, 2)
    ]
    # Of eight steps, the first reads only the table. The others read twelve positions on average.
    layer, table, cached = 6 * 128 * 128 + 3 * 128, 256 * 128, 12 * 2 * 64
    read = 2 * table + 7 / 8 * (
        2 * layer + jax.numpy.dtype(report["formats"]["dtype"]).itemsize * cached
    )
    assert rows[0]["bytes_per_step"] == pytest.approx(read, rel=0.01)
    speed = read / rows[0]["seconds_per_token"]
    assert rows[0]["bandwidth_share"] == pytest.approx(speed / report["bandwidth"], rel=0.01)
    assert "formats" in calm.refused("bench", "gpu", "--part", "all", "--out", tmp_path / "x.json")


def test_the_gpu_commands_models_have_their_published_sizes():
    for config, parameters in (QWEN_1_5B, 1_543_714_304), (LLAMA_8B, 8_030_261_248):
        assert sum(x.size for x in array_shapes(config, None).values()) == parameters


@pytest.mark.parametrize(
    ("weights", "bits"), [("lossless", 11.5), ("dfloat11", 11), ("8 bits", 8.2), ("4 bits", 4.2)]
)
def test_a_random_model_is_all_in_its_format(weights, bits):
    backbone = BackboneConfig(layers=2, width=256, feed_forward=512, heads=2)
    model = random_model(TransformerConfig(vocab_size=2048, backbone=backbone), weights)
    count = 2 * 2048 * 256 + 2 * 10 * 256**2
    assert 8 * resident_bytes(model) / count == pytest.approx(bits, rel=0.08)
