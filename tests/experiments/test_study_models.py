"""Studies of real models: forked caches, measured memory, and a process for each cell."""

import json
import os
import signal
from operator import call
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml
from helpers import (
    hugging_face_folder,
    random_calm,
    random_transformer,
    reference,
    start,
    wait_until,
)

from calm_jax import CacheFormat, load
from calm_jax._util.paths import as_path
from calm_jax.decode import loop
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.tree import Tree
from calm_jax.models.base import branches, cache_shape
from calm_jax.sample.bank import stored_rows
from calm_jax.study.grid import read_study
from calm_jax.study.run import StudyFolder

pytestmark = pytest.mark.distributed

GRADER = """
import os, pathlib, time

def grade(text, gold):
    here = pathlib.Path(__file__).parent
    if gold == "w4" and (here / "hang").exists():
        (here / "hang").replace(here / "hung")
        time.sleep(600)
    if (here / "crash").exists():
        (here / "crash").unlink()
        os.kill(os.getpid(), 9)
    return len(text) % 2 == 0
"""


@pytest.mark.parametrize(("family", "name"), [("token", "k4v2"), ("calm", "exact")])
def test_a_forked_attempt_continues_its_parent_as_a_pass_without_pages_does(family, name):
    built = random_calm(positions=128) if family == "calm" else random_transformer(1, scale=0.4)
    model, kv, rng = built.unstacked(), CacheFormat.parse(name), np.random.default_rng(0)
    rules, size = loop.LoopRules(Sampler(), stops=(-1,)), model.block_size
    tree = Tree(model, rules, cache_shape(model, kv), [27], new_blocks=100, slots=3, forks=True)
    prompt = tuple(rng.integers(2, 96, 27 * size).tolist())
    keys = rng.integers(2**32, size=(99, 2), dtype=np.uint32)
    tree.ask(prompt)
    tree.start({n: keys[n] for n in range(3)})
    owners = {n: [n] * 100 for n in range(3)}  # whose key drew each block
    # The first fork falls on a page's end, and the others inside pages.
    for child, steps in enumerate([5, 7, 20, 13, 32, 1, 9], 3):
        loser, parent, _ = rng.permutation([a for a, _ in tree.advance(steps, False)])
        tree.drop([loser.index])
        tree.fork({child: parent.index}, {child: keys[child]})
        owners[child] = owners[parent.index][: parent.drawn] + [child] * (100 - parent.drawn)

    @jax.jit
    def redraw(tokens, keys):
        hidden, _ = model.extend(branches(model, kv), tokens[None])
        keys = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys), np.arange(100))
        return jax.vmap(lambda *both: rules.sampler(model, *both).value)(hidden[0, 26:126], keys)

    for attempt, has_ended in tree.advance(13, False):
        blocks = attempt.draws.value
        assert has_ended
        expected = redraw(np.r_[prompt, blocks.ravel()], keys[owners[attempt.index]])
        np.testing.assert_array_equal(blocks, expected)
    tree.ask(prompt)
    held = tree.batch.room.pages - tree.batch.ledger.pages.free_pages
    assert held == (0 if tree.batch.room.ring else 1)  # a window holds the prompt's unfinished page
    assert tree.batch.ledger.windows.free_pages == tree.batch.room.window_pages


def test_a_study_survives_a_kill_and_a_crash_and_draws_what_sample_draws(calm, tmp_path):
    model = hugging_face_folder("llama3", tmp_path)
    numbers = 3, 4, 5, 1, 6, 2  # which the sample of seed 0 asks as 1 to 6
    rows = ({"question": f"w{n} w7", "gold": f"w{n}"} for n in numbers)
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "grader.py").write_text(GRADER)
    settings = {"task": "task.jsonl", "questions": 4, "tuning_questions": 2, "attempts": 5}
    settings |= {"grader": "grader.py:grade", "max_new_tokens": 6, "batch_size": 2}
    settings |= {"models": "llama3", "memory": "1MiB", "kv": ["exact", "k2v2-r4096"]}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))
    command = "study", tmp_path / "study.yaml", "--out", tmp_path / "out"

    (tmp_path / "hang").touch()
    with start(*command) as process:
        wait_until((tmp_path / "hung").exists, process)
        os.kill(process.pid, signal.SIGKILL)
        process.communicate(timeout=60)  # the pipes close once the cell's process has ended too
    [answered] = tmp_path.glob("out/cells/*/.questions/2.json")
    before = json.loads(answered.read_text())

    (tmp_path / "crash").touch()
    crashed, too_large = calm(*command)["cells"]
    assert (crashed["status"], too_large["status"]) == ("failed", "infeasible")
    cell, _ = calm(*command)["cells"]
    bank = [json.loads(line) for line in Path(cell["bank"]).read_text().splitlines()]
    assert bank[:5] == before

    options = "--attempts", 5, "--max-new-tokens", 6, "--grader", f"{tmp_path}/grader.py:grade"
    options += "--questions", 6
    calm(
        "sample", model, "--task", tmp_path / "task.jsonl", *options, "--out", tmp_path / "b.jsonl"
    )
    sampled = [json.loads(line) for line in (tmp_path / "b.jsonl").read_text().splitlines()]
    assert [row["tokens"] for row in bank] == [row["tokens"] for row in sampled[10:]]
    parameters = sum(x.size for x in jax.tree.leaves(load(model).model))
    assert cell["memory"]["weights"] == 4 * parameters
    assert 0 < cell["memory"]["temporaries"] < cell["peak_bytes"] == sum(cell["memory"].values())


@pytest.mark.parametrize("family", ["token", "calm"])
def test_pruning_stops_the_attempts_that_fall_and_changes_no_other(family, tmp_path):
    calm = reference("energy-k2-gqa") / "calm"
    model = calm if family == "calm" else hugging_face_folder("llama3", tmp_path)
    rows = ({"question": f"w{n} w7", "gold": f"w{n}"} for n in range(1, 4))
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"task": "task.jsonl", "questions": 2, "tuning_questions": 1, "attempts": 12}
    settings |= {"models": str(model), "max_new_tokens": 32, "batch_size": 4}
    pruned = {"strategy": "prune", "keep": 0.25}
    settings |= {"confidence_window": 8, "decoding": {"whole": {}, "pruned": pruned}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    opened = StudyFolder(read_study(str(tmp_path / "study.yaml")), as_path(tmp_path / "out"), call)
    opened.run()

    whole, pruned = (stored_rows(opened.folder(cell) / "bank.jsonl") for cell in opened.study.cells)
    threshold, saved = opened.record(opened.study.cells[1])["threshold"], 0
    for full, row in zip(whole, pruned, strict=True):
        assert row["tokens"] == full["tokens"][: len(row["tokens"])]
        saved += len(full["tokens"]) - len(row["tokens"])
        if row["stop_reason"] == "pruned":
            assert full["lowest_window"] - 1e-5 <= row["lowest_window"] < threshold
        else:
            assert row["tokens"] == full["tokens"]
    assert saved > 0


def test_a_study_shows_the_blocks_that_fell_back_and_the_attempts_cut_off(calm, tmp_path):
    """One candidate matches no other, so every block falls back."""
    rows = ({"question": f"w{n} w7", "gold": f"w{n}"} for n in range(1, 4))
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"task": "task.jsonl", "questions": 2, "tuning_questions": 1, "attempts": 2}
    settings |= {"models": str(reference("energy-k2-gqa") / "calm"), "max_new_tokens": 2}
    settings |= {"decoding": {"temperature": 0.5, "candidates": 1}}
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(settings))
    result = calm("study", tmp_path / "study.yaml", "--out", tmp_path / "out")
    [cell] = result["cells"]
    assert (cell["fallback_share"], cell["cut_off_share"]) == (1, 1)
    assert result["recommendation"]["cell"] is None
    assert "Blocks fell back" in Path(result["report"]).read_text()
