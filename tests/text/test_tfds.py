import json

import pytest
from helpers import SMALL_AUTOENCODER, python, write_jsonl

from calm_jax.data.shards import Corpus

BUILD = """
import sys
import tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True

class Stories(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, _):
        return {"train": self._generate_examples(300), "test": self._generate_examples(7)}

    def _generate_examples(self, count):
        return ((i, {"text": f"café number {i}"}) for i in range(count))

config = tfds.download.DownloadConfig(try_download_gcs=False)
builder = Stories(data_dir=sys.argv[1], file_format="array_record")
builder.download_and_prepare(download_config=config)
"""


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    (folder / "build.py").write_text(BUILD)
    python(folder / "build.py", folder)
    return folder


def test_a_dataset_gives_the_tokens_of_its_texts(calm, data_dir, tmp_path):
    name = f"tfds:{data_dir}/stories/1.0.0"
    result = calm("prepare", name, "--valid", name, "--out", tmp_path / "a")
    assert (result["train"]["documents"], result["valid"]["documents"]) == (300, 7)
    source = write_jsonl(tmp_path / "same.jsonl", [f"café number {i}" for i in range(300)])
    calm("prepare", source, "--no-hold-out", "--tokenizer", tmp_path / "a", "--out", tmp_path / "b")
    first, second = (Corpus.open(tmp_path / name).train[:].tolist() for name in "ab")
    assert first == second
    assert "train, test" in calm.refused("prepare", f"{name}@dev", "--out", tmp_path / "c")


@pytest.mark.trains
def test_training_by_name_without_tensorflow(data_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(data_dir))
    script = """
import sys
from calm_jax.cli import main
try:
    main()
finally:
    assert "tensorflow" not in sys.modules
"""
    command = "train", *SMALL_AUTOENCODER, "--data", "tfds:stories", "--out", tmp_path, "--json"
    for steps in 2, 4:
        assert json.loads(python("-c", script, *command, "--steps", steps))["step"] == steps


def test_an_unknown_dataset_is_named(calm, tmp_path):
    assert "TFDS_DATA_DIR" in calm.refused("prepare", "tfds:nothing_here", "--out", tmp_path)
