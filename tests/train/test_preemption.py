"""Real processes, really killed. CALM_TEST_KILLS sets how often."""

import os
import random
import resource
import signal
import time

import pytest
from helpers import SMALL_CALM, finish, losses, start, wait_until

from calm_jax._util.paths import as_path
from calm_jax.io.checkpoints import latest_step

pytestmark = pytest.mark.distributed

KILLS = int(os.environ.get("CALM_TEST_KILLS", "4"))


@pytest.fixture
def command(data, autoencoder_run):
    return "train", *SMALL_CALM, "--data", data, "--autoencoder", autoencoder_run, "--log-every", 1


def names(run):
    return set(os.listdir(run / "checkpoints")) if (run / "checkpoints").exists() else set()


def test_kill_9_changes_nothing(calm, command, tmp_path):
    rng, run, during_saves = random.Random(0), tmp_path / "killed", 0
    for attempt in range(KILLS):
        before = names(run)
        with start(*command, "--out", run, "--steps", 10**6, "--checkpoint-every", 3) as process:
            if attempt % 4 == 3:
                time.sleep(rng.uniform(0, 5))  # while it starts, restores or compiles
            else:
                wait_until(lambda before=before: names(run) - before, process)
                time.sleep(rng.uniform(0, 1.5) * (attempt % 4 > 0))
            assert process.poll() is None, process.stderr.read()
        during_saves += any(not name.isdecimal() for name in names(run) - before)
    steps = (latest_step(as_path(run / "checkpoints")) or 0) + 10
    for folder in run, tmp_path / "whole":
        calm(*command, "--out", folder, "--steps", steps)
    assert losses(run) == losses(tmp_path / "whole")
    assert [step for step, _ in losses(run)] == list(range(1, steps + 1))
    assert during_saves
    print(f"{KILLS} kills, {during_saves} of them during a save, over {steps} steps")


def test_sigterm_saves_first(calm, command, tmp_path):
    run = tmp_path / "stopped"
    with start(*command, "--out", run, "--steps", 10**6, "--checkpoint-every", 10**6) as process:
        wait_until((run / "metrics.jsonl").exists, process)
        process.send_signal(signal.SIGTERM)
        assert "Saved step" in finish(process, 143)[1]
    [saved] = map(int, names(run))
    assert losses(run)[-1][0] == saved
    for folder in run, tmp_path / "whole":
        calm(*command, "--out", folder, "--steps", saved + 5)
    assert losses(run) == losses(tmp_path / "whole")


def test_a_failed_save_loses_nothing(calm, command, tmp_path):
    calm(*command, "--out", tmp_path, "--steps", 3, "keep_last=1")
    with start(*command, "--out", tmp_path, "--steps", 6, "keep_last=1") as process:
        # To a writer, this limit is a disk that fills up.
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (30_000, 30_000))
        error = finish(process, 1)[1]
    assert "Cannot save a checkpoint" in error
    assert "calm_jax/" not in error  # no traceback of ours; TensorStore prints some of its own
    assert "3" in names(tmp_path)
    assert calm(*command, "--out", tmp_path, "--steps", 6, "keep_last=1")["step"] == 6
    assert names(tmp_path) == {"6"}


def test_retention(calm, command, tmp_path):
    rule = "keep_last=2", "keep_every=6", "--checkpoint-every", 2
    calm(*command, "--out", tmp_path, "--steps", 17, *rule)
    assert names(tmp_path) == {"6", "12", "16", "17"}
