import dataclasses
import hashlib
import json
import shutil
import signal
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import hugging_face_folder, reference
from scipy import special, stats

from calm_jax import Tokenizer, load
from calm_jax._store.digests import json_digest
from calm_jax.answers.tasks.task import open_task
from calm_jax.cache import ExactCache
from calm_jax.heads.denoiser import Denoiser
from calm_jax.sample.drawing import Decoding, draw_attempts
from calm_jax.sample.judge import Judge
from calm_jax.settings.tasks import Prompting

QUESTIONS = ["w5 w6 w7", "w8", "w9 w10 w11 w12 w13 w14", "w8", "w15 w16"]


def write_task(path, texts=QUESTIONS):
    path.write_text("".join(json.dumps({"question": q, "gold": "w3"}) + "\n" for q in texts))
    return path


def rows_of(*banks):
    """Without their timings."""
    rows = [json.loads(line) for bank in banks for line in bank.read_text().splitlines()]
    return [{k: v for k, v in row.items() if not k.endswith("seconds")} for row in rows]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    write_task(folder / "task.jsonl")
    hugging_face_folder("llama3", folder)
    return folder


def sample(model, folder, *options):
    sizes = "--attempts", 6, "--batch-size", 4, "--max-new-tokens", 10, "--temperature", 0.5
    return "sample", model, "--task", folder / "task.jsonl", *sizes, *options


@pytest.fixture(scope="module")
def token_bank(calm, folder):
    result = calm(*sample(folder / "llama3", folder, "--out", folder / "tokens.jsonl"))
    assert (result["questions"], result["attempts"], result["rows"]) == (5, 6, 30)
    assert result["system"] == "llama3 T=0.5" and result["tokens_per_second"] > 0
    return folder / "tokens.jsonl"


def test_rows_hold_the_models_own_signals(folder, token_bank):
    loaded, task, rows = (
        load(folder / "llama3"),
        open_task(folder / "task.jsonl"),
        rows_of(token_bank),
    )
    assert [(row["question"], row["attempt"]) for row in rows] == [
        (question, attempt) for question in QUESTIONS for attempt in range(6)
    ]
    assert len({tuple(row["tokens"]) for row in rows}) == 30  # two of the questions are one text
    forward = jax.jit(lambda model, tokens: model.logits(model(tokens[None]))[0])
    for place, row in enumerate(rows):
        prompt, new = (
            loaded.tokenizer.encode(task.prompt(task.questions[place // 6])),
            row["tokens"],
        )
        logits = forward(loaded.model, np.resize(prompt + new, 32))
        p = special.softmax(np.array(logits, float)[len(prompt) - 1 :][: len(new)], axis=1)
        expected = {
            "log_probability": np.log(p[np.arange(len(new)), new]).mean(),
            "lowest_window": np.log(p[np.arange(len(new)), new]).mean(),  # it is shorter than one
            "entropy": stats.entropy(p, axis=1).mean(),
            "margin": np.diff(np.sort(p)[:, -2:]).mean(),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert row["stop_reason"] == ("eos" if new[-1] in loaded.tokenizer.stops else "length")


KILLED = """
import os, signal
from calm_jax.answers.banks.writer import BankWriter
from calm_jax.cli import main

def append_and_die(self, rows, append=BankWriter.append):
    append(self, rows)
    if len(self.done) > 24:
        os.kill(os.getpid(), signal.SIGKILL)

BankWriter.append = append_and_die
main()
"""


def test_a_killed_run_resumes_to_the_same_bank(calm, folder, token_bank, tmp_path):
    arguments = sample(folder / "llama3", folder, "--out", bank := tmp_path / "bank.jsonl")
    killed = subprocess.run([sys.executable, "-c", KILLED, *map(str, arguments)])
    assert killed.returncode == -signal.SIGKILL
    before = bank.read_bytes()
    bank.write_bytes(before + before[:70])  # as if the kill had come inside a write
    assert calm(*arguments)["new_rows"] == 30 - before.count(b"\n") > 0
    assert bank.read_bytes().startswith(before) and rows_of(bank) == rows_of(token_bank)
    assert calm(*arguments)["new_rows"] == 0

    other = hugging_face_folder("qwen2", tmp_path)
    changed = sample(other, folder, "--out", bank, "--system", "llama3 T=0.5")
    assert "weights was" in calm.refused(*changed)
    assert "top_k was None and is 3" in calm.refused(*arguments, "--top-k", 3)
    assert rows_of(bank) == rows_of(token_bank)


def test_calms_shards_make_up_its_bank(calm, folder, tmp_path):
    options = "--candidates", 8, "--kv", "k4v2", "--kv-budget", "20kB"
    arguments = sample(reference("energy-k2-gqa") / "calm", folder, *options, "--out")
    whole, *shards = (tmp_path / f"{name}.jsonl" for name in "abc")
    assert 0 < calm(*arguments, whole)["cache_bytes"] <= 20_000
    assert calm(*arguments, shards[0], "--shard", "2/2")["questions"] == 3
    assert calm(*arguments, shards[1], "--shard", "1/2")["questions"] == 2
    assert sorted(rows_of(*shards), key=lambda row: row["question_id"]) == rows_of(whole)
    assert all(0 <= row["agreement"] <= 1 and "entropy" not in row for row in rows_of(whole))
    assert calm("score", *shards)["systems"]["calm T=0.5 candidates=8 k4v2"]["attempts"] == 30


BYTES = Tokenizer.train([], 260)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Guesser:
    """Says 7 three times in four and otherwise 8, and runs on."""

    block_size: int = 4
    context: int = 400
    packing: str = "documents"

    def empty_caches(self, batch, blocks):
        return (ExactCache.empty((batch, blocks, 1, 1), jnp.float32),)

    def extend(self, caches, tokens):
        entries = jnp.zeros((len(tokens), tokens.shape[1] // 4, 1, 1))
        return entries[..., 0], (caches[0].append(entries, entries),)

    def draw(self, hidden, key, n):
        blocks = jnp.array(BYTES.encode_pieces([" 7\n1", " 8\n2"]))
        return blocks[jnp.int32(jax.random.bernoulli(key, 0.25, (n,)))]


def guess(tmp_path, attempts, on_row, **options):
    (tmp_path / "quiz.csv").write_text("question,gold\n3+4?,7\n1+1?,2\n")
    task = open_task(tmp_path / "quiz.csv", prompting=Prompting(shots=1))
    prompts = Decoding().prompts(Guesser(), BYTES, task)
    return draw_attempts(prompts, task, Decoding(), attempts, on_row, system="m", **options)


def test_attempts_are_independent_draws_that_are_cut_graded_and_verified(tmp_path):
    rows, asked = [], set()

    def verifier(question, texts):
        asked.add((question, *texts))
        return [int(text) for text in texts]

    cost = guess(tmp_path, 400, rows.append, verifier=verifier)
    assert (cost.attempts, cost.tokens) == (400, 1200)
    assert asked == {("3+4?", " 7"), ("3+4?", " 8")}
    assert {(r["answer"], r["correct"], r["stop_reason"], r["verifier_score"]) for r in rows} == {
        ("7", True, "stop", 7),
        ("8", False, "stop", 8),
    }
    assert all(row["verifier_seconds"] > 0 and row["draws"] == 9 for row in rows)
    correct = np.array([row["correct"] for row in rows])
    assert stats.binomtest(correct.sum(), 400, 0.75).pvalue > 1e-3
    # Two of its three tokens are certain, and eight further draws vote on the digit.
    votes = np.array([8 * (3 * row["agreement"] - 2) for row in rows]).round().astype(int)
    for chosen, chance in (correct, 0.75), (~correct, 0.25):
        assert stats.binomtest(votes[chosen].sum(), 8 * chosen.sum(), chance).pvalue > 1e-3


def test_a_model_as_verifier(calm, folder, tmp_path):
    """Its tokenizer learns Yes and No in place of w1 and w2."""
    judge = hugging_face_folder("llama3", tmp_path)
    words = (judge / "tokenizer.json").read_text().replace('"w1"', '"Yes"').replace('"w2"', '"No"')
    (judge / "tokenizer.json").write_text(words)
    loaded, texts = load(judge), ["w3", "w4 w9", "w30"]
    # Words that it does not know are 0.
    prompts = [
        [*loaded.tokenizer.prefix, 0, 5, 0, *t, 0, 0, 0, 0, 1, 0, 0, 0] for t in ([3], [4, 9], [30])
    ]
    forward = jax.jit(lambda model, tokens: model.logits(model(tokens[None]))[0])
    logits = np.array([forward(loaded.model, np.resize(p, 32))[len(p) - 1] for p in prompts])
    expected = special.expit(logits[:, 1] - logits[:, 2])
    assert Judge.open(judge)("w5", texts) == pytest.approx(expected, abs=1e-5)
    too_long = Judge.open(judge)("w5", ["w3 " * loaded.model.context, "w3"])
    assert too_long == pytest.approx([np.nan, expected[0]], abs=1e-5, nan_ok=True)

    lines = [f"q,w5,{text},{texts[expected.argmax()]}" for text in texts]
    (tmp_path / "m.csv").write_text("\n".join(["question_id,question,text,gold", *lines]))
    system = calm("score", tmp_path / "m.csv", "--verifier", judge)["systems"]["m"]
    assert system["delivered"]["verifier"]["3"] == 1 and system["cost"]["verifier_seconds"] > 0
    assert "cannot tell Yes from No" in calm.refused(
        "score", tmp_path / "m.csv", "--verifier", folder / "llama3"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--shard", "3/2"), "--shard takes 0/2 and 1/2 for two workers, not 3/2"),
        (("--shard", "0/0"), "--shard takes 0/2 and 1/2 for two workers, not 0/0"),
        (("--out", "bank.csv"), "local .jsonl file"),
        (("--task", "adition"), "neither a file nor one of addition"),
        (("--attempts", 10**9), "One run makes 1 to"),
        (("--max-new-tokens", 128), "exceed the model's context"),
        (("--kv-budget", "1kB"), "Raise it"),
        (("--verifier", reference("energy-k2-gqa") / "calm"), "Give --verifier a token model"),
    ],
)
def test_bad_input(calm, folder, tmp_path, options, cause):
    arguments = sample(folder / "llama3", folder, "--out", tmp_path / "bank.jsonl", *options)
    assert cause in calm.refused(*arguments)


def test_a_calm_bank_grows_on_a_machine_that_rounds_otherwise(calm, tmp_path, monkeypatch):
    command = "sample", reference("release-1") / "calm", "--task", "addition", "--questions", 1
    command += "--shots", 0, "--out", tmp_path / "bank.jsonl"
    calm(*command, "--attempts", 1)
    embed = Denoiser.embed
    monkeypatch.setattr(Denoiser, "embed", lambda *given: jnp.nextafter(embed(*given), 1.0))
    assert calm(*command, "--attempts", 2)["new_rows"] == 1


def as_if_begun_on_this_machine(bank, model):
    """The second release's digest of a flow head differs from one processor to another."""
    arrays = jax.tree.leaves(load(model, for_decoding=True).model)
    digest = hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays))
    record = json.loads(bank.with_suffix(".jsonl.settings").read_text())
    del record["sums"]
    record["settings"]["weights"] = digest.hexdigest()[:12]
    fingerprint = json_digest(record["settings"], 12)
    bank.write_text(bank.read_text().replace(rows_of(bank)[0]["settings"], fingerprint))
    record["bank"][1] = zlib.crc32(bank.read_bytes())
    bank.with_suffix(".jsonl.settings").write_text(json.dumps(record))


def test_a_calm_bank_of_the_second_release_grows_and_one_of_the_first_does_not(calm, tmp_path):
    bank = shutil.copytree(reference("release-2") / "bank", tmp_path / "bank") / "calm.jsonl"
    command = "sample", reference("release-1") / "calm", "--task", "addition", "--out", bank
    command += "--questions", 1, "--shots", 0, "--temperature", 0.5, "--candidates", 3
    as_if_begun_on_this_machine(bank, command[1])
    assert calm(*command, "--attempts", 2)["new_rows"] == 1
    assert len({row["settings"] for row in rows_of(bank)}) == 1
    assert "by_token was None" in calm.refused(*command, "--attempts", 3, "--by-token")

    record = json.loads(bank.with_suffix(".jsonl.settings").read_text())
    del record["settings"]["fallback"], record["sums"]
    bank.with_suffix(".jsonl.settings").write_text(json.dumps(record))
    assert "took a plain draw" in calm.refused(*command, "--attempts", 3)


def test_the_share_of_blocks_that_fell_back_stands_beside_the_count(calm, folder, tmp_path):
    """One candidate matches no other, so every block falls back."""
    model, bank = reference("energy-k2-gqa") / "calm", tmp_path / "bank.jsonl"
    command = sample(model, folder, "--candidates", 1, "--questions", 1, "--out", bank)
    assert calm(*command)["fallback_share"] == 1
    assert {row["fallback_share"] for row in rows_of(bank)} == {1}
    assert "100.0% of the blocks fell back" in calm.run(*command)[1]


def test_a_bank_goes_on_whether_or_not_bfloat16_weights_are_widened(calm, folder, tmp_path):
    model = hugging_face_folder("llama3", tmp_path)
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    rounded = {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(rounded, model / "model.safetensors")
    command = sample(model, folder, "--questions", 1, "--out", tmp_path / "bank.jsonl")
    calm(*command, "--weight-dtype", "float32")
    assert calm(*command)["new_rows"] == 0


def test_a_bank_takes_no_rows_from_another_rotary_scaling(calm, folder, tmp_path):
    model = hugging_face_folder("llama3", tmp_path)
    command = sample(model, folder, "--questions", 1, "--out", tmp_path / "bank.jsonl")
    calm(*command)
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["factor"] *= 2
    (model / "config.json").write_text(json.dumps(config))
    assert "rotary" in calm.refused(*command, "--attempts", 7)
