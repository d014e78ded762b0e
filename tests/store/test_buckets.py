"""`gs://` paths, on an in-memory stand-in. Orbax has its own client, which this cannot replace."""

import gzip
import threading

import fsspec
import pytest
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from helpers import python, reference

import calm_jax
from calm_jax import InputError
from calm_jax._store import locks
from calm_jax._util.paths import as_path
from calm_jax.data.shards import Corpus
from calm_jax.io.checkpoints import latest_step
from calm_jax.train.metrics import read_metrics


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))

    def find(self, *arguments, **options):
        found = super().find(*arguments, **options)
        return found if isinstance(found, dict) else [name.lstrip("/") for name in found]

    def glob(self, *arguments, **options):
        return [name.lstrip("/") for name in super().glob(*arguments, **options)]


@pytest.fixture(autouse=True)
def bucket(monkeypatch):
    fake, real = Bucket(), fsspec.filesystem

    def filesystem(name, **options):
        return real(name, **options) if name == "file" else fake

    monkeypatch.setattr(fsspec, "filesystem", filesystem)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", filesystem)
    monkeypatch.setattr(locks, "_HEARTBEAT", 0.2)
    yield fake
    fake.store.clear()


def test_prepare_and_evaluate_in_a_bucket(calm, bucket):
    local = reference("energy-k2-gqa") / "calm"
    for file in local.iterdir():
        bucket.pipe(f"gs://b/model/{file.name}", file.read_bytes())
    bucket.pipe("gs://b/raw/1.jsonl.gz", gzip.compress(b'{"text": "w1 w2 w3 w4"}'))
    bucket.pipe("gs://b/raw/deeper/2.txt", b"w5 w6 w7")
    bucket.pipe("gs://b/valid.csv", b"text\n" + b"w8 w9 " * 9)
    options = "--valid", "gs://b/*.csv", "--tokenizer", "gs://b/model", "--out", "gs://b/data"
    assert calm("prepare", "gs://b/raw", *options)["path"] == "gs://b/data"
    assert Corpus.open("gs://b/data").train[2:].tolist() == [3, 4, 97, 5, 6, 7, 97]
    arguments = "--data", "gs://b/data", "--window", 8, "--samples", 2
    assert calm("eval", "gs://b/model", *arguments) == calm("eval", local, *arguments)


def test_a_live_lease_keeps_others_out_and_a_dead_one_does_not(bucket):
    folder, held, done = as_path("gs://b/run"), threading.Event(), threading.Event()

    def hold():
        with locks.exclusive(folder):
            held.set()
            done.wait()

    (holder := threading.Thread(target=hold, daemon=True)).start()
    held.wait(10)
    with pytest.raises(InputError, match="Another command"), locks.exclusive(folder):
        pass
    done.set()
    holder.join()
    bucket.pipe("gs://b/run/.lock", b"left by a killed job")
    with locks.exclusive(folder):
        assert bucket.cat("gs://b/run/.lock") != b"left by a killed job"
    assert not bucket.exists("gs://b/run/.lock")


def test_other_schemes_are_refused():
    with pytest.raises(InputError, match="starts with gs://"):
        calm_jax.load("s3://b/model")


def test_a_failed_request_is_not_taken_for_absence(bucket, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(bucket, "info", unreachable)
    for look in read_metrics, latest_step:
        with pytest.raises(ConnectionError):
            look(as_path("gs://b/run"))


LISTINGS = """
import fsspec
from calm_jax import load
class Client(fsspec.AbstractFileSystem):
    protocol = "gs", "gcs"
print(Client(finalize_on_close=True).dircache.use_listings_cache)
"""


def test_no_client_keeps_a_listing_even_without_the_command():
    """gcsfs's own client may look for a cloud, so one with its protocols stands in."""
    assert python("-c", LISTINGS).strip() == "False"
