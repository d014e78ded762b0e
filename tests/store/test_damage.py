"""Damaged, swapped and foreign files are refused by name, and never give another result."""

import errno
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import CASES, losses, reference, write_jsonl

import calm_jax
from calm_jax import InputError
from calm_jax.data.shards import Corpus

SIZES = "layers=1", "width=32", "heads=2", "feed_forward=32", "window=32", "log_every=1"
TRAIN = "train", "tiny-transformer", *SIZES, "--data", "data", "--out", "run"
SAMPLE = "sample", "run", "--task", "addition", "--questions", 2, "--attempts", 2, "--shots", 1

pytestmark = pytest.mark.trains


@pytest.fixture(scope="module")
def stored(calm, data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("stored"))
        shutil.copytree(data, "data")
        calm(*TRAIN, "--steps", 2, "--checkpoint-every", 1)
        calm("compress", "run", "--method", "rtn", "--group-size", 32, "--out", "compressed")
        loaded = calm_jax.load("run")
        calm_jax.save(loaded.model, loaded.tokenizer, "saved")
        os.mkdir("bank"), os.mkdir("bits")
        calm(*SAMPLE, "--out", "bank/bank.jsonl")
        calm("allocate", "run", "--budget", 3, "--method", "fixed", "--out", "bits/bits.json")
    return folder


@pytest.fixture(autouse=True)
def copy(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))


def model(name):
    loaded = calm_jax.load(name)
    arrays = [np.asarray(x).tobytes() for x in jax.tree.leaves(loaded.model)]
    return loaded.model.config, loaded.window, arrays, words(loaded.tokenizer)


def words(tokenizer):
    return tokenizer.decode(range(tokenizer.vocab_size)), tokenizer.stops, tokenizer.pad


def prepared(name):
    corpus = Corpus.open(name)
    return corpus.train[:].tolist(), corpus.valid[:].tolist(), words(corpus.tokenizer)


OPEN = {
    "data": prepared,
    "run": model,
    "compressed": model,
    "saved": model,
    "bank": lambda name: calm_jax.score_banks(f"{name}/bank.jsonl")["systems"],
    "bits": lambda name: calm_jax.CacheFormat.parse(f"{name}/bits.json"),
}


def flip(file, place, bit=0):
    content = bytearray(file.read_bytes())
    content[place] ^= 1 << bit
    file.write_bytes(content)


@pytest.mark.parametrize("name", OPEN)
def test_one_damaged_byte_is_refused_or_changes_nothing(name):
    rng, expected, refusals = np.random.default_rng(0), OPEN[name](name), 0
    unread = {"1", "optimizer", "tensorboard"}
    files = [f for f in sorted(Path(name).rglob("*")) if f.is_file() and unread.isdisjoint(f.parts)]
    for file in (file for file in files if file.stat().st_size):
        for _ in range(3 if name == "run" else 12):
            damage = file, rng.integers(file.stat().st_size), rng.integers(8)
            flip(*damage)
            try:
                assert OPEN[name](name) == expected, damage
            except InputError as error:
                assert name in str(error), damage
                refusals += 1
            flip(*damage)
    assert refusals > 5


def test_training_goes_on_from_the_last_sound_checkpoint(calm):
    before = losses(Path("run"))
    files = (file for file in Path("run/checkpoints/2/model").rglob("*") if file.is_file())
    largest = max(files, key=lambda file: file.stat().st_size)
    flip(largest, largest.stat().st_size // 2)
    assert "checkpoints/2" in calm.refused("eval", "run", "--data", "data")
    status, _, error = calm.run(*TRAIN, "--steps", 2)
    assert status == 0 and "damaged" in error
    assert losses(Path("run")) == before and model("run")[2] == model("saved")[2]


def test_another_tokenizer_in_a_run(calm):
    shutil.copy(reference("release-1") / "token" / "tokenizer.json", "run")
    assert "run/tokenizer.json" in calm.refused("generate", "run", "--prompt", "a")


@pytest.mark.parametrize("source", ["data", reference("release-1") / "prepared"], ids=["new", "1"])
@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_a_shard_of_the_right_size_and_the_wrong_content(calm, source, byte):
    [shard] = shutil.copytree(source, Path("other")).glob("train-*.bin")
    kept = shard.read_bytes()[: shard.stat().st_size // 10]
    shard.write_bytes(kept.ljust(shard.stat().st_size, byte))
    command = *TRAIN[:-4], "batch_size=2", "--data", "other", "--out", "new"
    assert shard.name in calm.refused(*command)


def test_a_sweep_scores_again_when_its_validation_text_changes(calm):
    def score(text):
        write_jsonl(Path("valid.jsonl"), [text * 20] * 4)
        options = "--data", "data", "--valid", "valid.jsonl", "--out", "sweep"
        return calm("sweep", *TRAIN[1:-4], "steps=1", "lr=1e-3,1e-3", *options)["cells"][0]

    assert score(" one two") != score(" six six")


def test_a_users_own_files_stay(calm):
    Path("x.png").write_bytes(b"mine")
    calm.run("allocate", "run", "--budget", 3, "--method", "fixed", "--out", "x.json")
    assert Path("x.png").read_bytes() == b"mine"
    before = model("compressed")
    Path("compressed/.unfinished-compression").touch()
    assert "--out" in calm.refused(
        "compress", "compressed", "--method", "rtn", "--out", "compressed"
    )
    with pytest.raises(InputError, match="not empty"):
        calm_jax.save(calm_jax.load("run").model, calm_jax.Tokenizer.open("run"), "data")
    assert model("compressed") == before


def test_repeated_and_missing_keys(calm):
    assert "'model' is given again" in calm.refused("plan", CASES / "repeated-key.yaml")
    for path in map(Path, ["run/calm-run.json", reference("release-1") / "token/calm-run.json"]):
        manifest = json.loads(path.read_text())
        del manifest["autoencoder"]
        Path("run/calm-run.json").write_text(json.dumps(manifest))
        assert "'autoencoder'" in calm.refused("generate", "run", "--prompt", "a")


def test_a_model_that_cannot_fit_is_refused_with_its_size(calm):
    assert "iB on a device" in calm.refused(*TRAIN[:-1], "huge", "width=100000")


def test_a_full_disk_names_the_path_and_leaves_nothing_hidden(calm):
    command = "compress", "run", "--method", "rtn", "--group-size", 32, "--out", "new"
    with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        status, _, error = calm.run(*command)
    assert status and "new/" in error and "No space" in error
    calm(*command)
    assert not [file for file in Path().rglob(".*") if file.parts[0] != "data"]
