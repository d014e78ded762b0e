import json

import numpy as np
import pytest
import tokenizers
from helpers import hugging_face_folder, reference

from calm_jax import InputError, Tokenizer
from calm_jax.io import original
from calm_jax.io.load import read_stored
from calm_jax.io.tensors import read_tensors


def same(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


@pytest.mark.parametrize("name", ["energy-k2-gqa", "flow-k4", "diffusion-k4"])
def test_an_import_is_exported_as_the_original_wrote_it(calm, tmp_path, name):
    calm("export", reference(name) / "calm", "--format", "original", "--out", tmp_path)
    for ours, theirs in (tmp_path, "calm"), (tmp_path / "autoencoder", "autoencoder"):
        assert same(read_tensors(ours), read_tensors(reference(name) / theirs))
        assert read_stored(ours).config == read_stored(reference(name) / theirs).config
    assert json.loads((tmp_path / "config.json").read_text())["ae_path"].endswith("autoencoder")


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3"])
def test_an_import_is_exported_as_transformers_wrote_it(calm, tmp_path, name):
    source, out = hugging_face_folder(name, tmp_path), tmp_path / "out"
    calm("export", source, "--format", "hf", "--out", out)
    assert same(read_tensors(out), read_tensors(source))
    before, after = (read_stored(folder).config.backbone for folder in (source, out))
    assert after.channels == before.channels
    assert after.to_dict() == before.to_dict() | {"head_size": after.head_size}


def test_mistakes_are_refused_and_nothing_is_replaced(calm, tmp_path):
    source = reference("energy-k2-gqa") / "calm"
    assert "--format original" in calm.refused(
        "export", source, "--format", "hf", "--out", tmp_path
    )
    (tmp_path / "config.json").write_text("mine")
    assert "not empty" in calm.refused("export", source, "--format", "original", "--out", tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_what_the_original_cannot_run_is_refused(tmp_path):
    stored = read_stored(reference("energy-k2-gqa") / "calm")
    config = type(stored.config)(input="sum")
    with pytest.raises(InputError, match="input=sum"):
        original.write(stored._replace(config=config), tmp_path)


def test_an_added_pad_token_stays_out_of_an_export(tmp_path):
    words = tokenizers.models.WordLevel({"a": 0, "</s>": 1}, "a")
    tokenizer = Tokenizer(tokenizers.Tokenizer(words))
    tokenizer.save(tmp_path, with_pad=False)
    assert (tokenizer.pad, tokenizer.rows_needed(1), tokenizer.rows_needed(4)) == (2, 2, 3)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size() == 2
    assert Tokenizer.open(tmp_path).fingerprint == tokenizer.fingerprint


def test_merges_are_saved_as_the_originals_transformers_reads_them(tmp_path):
    Tokenizer.train(["abab"], 261).save(tmp_path)
    assert json.loads((tmp_path / "tokenizer.json").read_text())["model"]["merges"] == ["a b"]
