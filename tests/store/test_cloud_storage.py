"""Orbax's and gcsfs's own clients against an emulator. Run by `make test-cloud-storage`."""

import contextlib
import json
import os
import signal
import socket
import urllib.request

import pytest
from helpers import SMALL_AUTOENCODER, finish, free_address, losses, start, wait_until

emulator = pytest.importorskip("gcp_storage_emulator.server", reason="make test-cloud-storage")
pytestmark = pytest.mark.skipif(
    [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="needs a network with nothing but loopback, since the clients look for a cloud",
)


@pytest.fixture
def address(monkeypatch):
    objects = emulator.objects

    def download(request, response, storage, *rest, plain=objects.download):
        """The emulator leaves out a header that the real service sends and TensorStore needs."""
        with contextlib.suppress(objects.NotFound):
            stored = storage.get_file_obj(
                request.params["bucket_name"], request.params["object_id"]
            )
            response["x-goog-generation"] = stored["generation"]
        plain(request, response, storage, *rest)

    monkeypatch.setattr(objects, "download", download)
    monkeypatch.setenv("FSSPEC_GCS_TOKEN", "anon")
    host, port = free_address().split(":")
    server = emulator.create_server(host, int(port), in_memory=True, default_bucket="bucket")
    server.start()
    for name in "STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL":
        monkeypatch.setenv(name, f"http://{host}:{port}")
    yield f"http://{host}:{port}"
    server.stop()


def test_prepare_train_with_a_kill_and_evaluate(calm, data, address, tmp_path):
    def run(*arguments):
        with start(*arguments, "--json") as process:
            return json.loads(finish(process, 0)[0])

    def objects():
        with urllib.request.urlopen(f"{address}/storage/v1/b/bucket/o") as reply:
            return [item["name"] for item in json.load(reply).get("items", [])]

    run("prepare", data.parent / "counting.jsonl", "--out", "gs://bucket/data", "--vocab-size", 300)
    command = "train", *SMALL_AUTOENCODER, "steps=90", "checkpoint_every=30"
    remote = *command, "--data", "gs://bucket/data", "--out", "gs://bucket/run"
    with start(*remote) as process:
        wait_until(lambda: "run/checkpoints/30/commit_success.txt" in objects(), process)
        os.kill(process.pid, signal.SIGKILL)
    assert "run/checkpoints/90/commit_success.txt" not in objects()
    result = run(*remote)

    calm(*command, "--data", data, "--out", tmp_path)
    assert result["loss"] == losses(tmp_path)[-1][1]
    assert run("eval", "gs://bucket/run", "--data", "gs://bucket/data") == calm(
        "eval", tmp_path, "--data", data
    )
    assert not [name for name in objects() if ".lock" in name]
