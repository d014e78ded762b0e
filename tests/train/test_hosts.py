"""Two real processes under jax.distributed, on loopback."""

import contextlib
import json
import signal

import numpy as np
import pytest
from helpers import SMALL_CALM, finish, free_address, losses, start, wait_until

from calm_jax.train.metrics import read_metrics

pytestmark = pytest.mark.distributed


@pytest.fixture(scope="module")
def command(data, autoencoder_run):
    # Five windows do not split over two hosts.
    validation = "valid_every=6", "valid_windows=5"
    folders = "--data", data, "--autoencoder", autoencoder_run
    return "train", *SMALL_CALM, *folders, *validation, "--log-every", 1, "--json"


@contextlib.contextmanager
def two_hosts(*arguments, folders=(None, None)):
    job = "--coordinator", free_address(), "--processes", 2
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(start(*arguments, *job, "--process-id", i, cwd=folder))
            for i, folder in enumerate(folders)
        ]


def test_two_hosts_are_one_run(calm, command, tmp_path):
    """Two hosts, then one, then two on another mesh, against one host throughout."""
    moved, whole = tmp_path / "moved", tmp_path / "whole"
    calm(*command, "--out", whole, "--steps", 18)
    with two_hosts(*command, "--out", moved, "--steps", 6) as hosts:
        assert [json.loads(finish(host, 0)[0])["step"] for host in hosts] == [6, 6]
    calm(*command, "--out", moved, "--steps", 12)
    with two_hosts(*command, "--out", moved, "--steps", 18, "--mesh", "fsdp=2") as hosts:
        assert [json.loads(finish(host, 0)[0])["step"] for host in hosts] == [18, 18]
    np.testing.assert_allclose(losses(moved), losses(whole), rtol=1e-4)
    scores = [
        [(row["step"], row["brier_1"]) for row in read_metrics(run, "validation.jsonl")]
        for run in (moved, whole)
    ]
    assert [step for step, _ in scores[0]] == [0, 6, 12, 18]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_sigterm_on_one_host_saves_all(calm, command, tmp_path):
    endless = "--steps", 10**6, "--checkpoint-every", 10**6, "valid_every=null"
    with two_hosts(*command, "--out", tmp_path, *endless) as hosts:
        wait_until((tmp_path / "metrics.jsonl").exists, hosts[0])
        hosts[1].send_signal(signal.SIGTERM)
        for host in hosts:
            finish(host, 143)
    [saved] = (tmp_path / "checkpoints").iterdir()
    assert losses(tmp_path)[-1][0] == int(saved.name)
    assert calm("generate", tmp_path, "--prompt", " one")["outputs"]


def test_hosts_that_share_no_folder_are_refused_at_the_start(command, tmp_path):
    folders = tmp_path / "a", tmp_path / "b"
    for folder in folders:
        folder.mkdir()
    with two_hosts(*command, "--out", "run", folders=folders) as hosts:
        assert all("do not share run" in finish(host, 2)[1] for host in hosts)
    assert not list(tmp_path.glob("*/run/[!.]*"))


def test_half_a_job_description_is_refused(calm, command, tmp_path):
    assert "go together" in calm.refused(*command, "--out", tmp_path, "--processes", 2)
