import csv
import json

import numpy as np
import pytest

from calm_jax.data.shards import Corpus
from calm_jax.text.pairs import IGNORED, lay_out_pairs, unmarked

EOS, PAD = 1, 2
PAIRS = [("2 + 2 =", " 4"), ("", "no prompt"), ('a, "b"', " c\nd")]


@pytest.mark.parametrize("seed", range(40))
def test_each_completion_token_counts_once_after_what_precedes_it(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 2, 3, 4]))
    window = size * int(rng.integers(2, 9))
    lengths = rng.integers([1, 0], 3 * window, size=(8, 2))
    words = np.split(np.arange(10, 10 + lengths.sum()), np.cumsum(lengths)[:-1])  # all differ
    prompts, completions = words[::2], [np.r_[part, EOS] for part in words[1::2]]
    stream = np.concatenate([np.r_[p, PAD, c] for p, c in zip(prompts, completions, strict=True)])
    rows = lay_out_pairs(stream, window, size, eos=EOS, pad=PAD, filler=PAD)

    counted = (rows >= 0) & (rows != PAD)
    np.testing.assert_array_equal(rows[counted], np.concatenate(completions))
    assert not counted[:, :size].any()
    blocks = (rows >= 0).reshape(-1, size)
    assert (blocks == blocks[:, :1]).all()
    numbered = counted[:, 1:] & (rows[:, 1:] != EOS)
    assert (np.diff(unmarked(rows))[numbered] == 1).all()


def test_a_prompt_may_hold_eos_and_is_filled_on_the_left():
    rows = lay_out_pairs(np.array([5, EOS, 6, PAD, 7, 8, EOS]), 10, 2, eos=EOS, pad=PAD, filler=9)
    assert rows.tolist() == [[~9, ~5, ~EOS, ~6, 7, 8, EOS, PAD, IGNORED, IGNORED]]


def write(path, names):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=";").writerows([["My pairs"], [], names, *PAIRS])
    else:
        path.write_text("\n".join(json.dumps(dict(zip(names, p, strict=True))) for p in PAIRS))
    return path


@pytest.mark.parametrize(
    ("file", "names", "options"),
    [
        ("a.jsonl", ["prompt", "completion"], []),
        ("a.csv", ["Prompt", "COMPLETION "], []),
        ("a.jsonl", ["prompt", "answer"], ["--completion-field", "answer"]),
        ("a.jsonl", ["q", "a"], ["--prompt-field", "q", "--completion-field", "a"]),
    ],
)
def test_pairs_are_read(calm, tmp_path, file, names, options):
    result = calm("prepare", write(tmp_path / file, names), "--out", tmp_path / "data", *options)
    corpus = Corpus.open(tmp_path / "data")
    encode, pad, eos = corpus.tokenizer.encode, corpus.tokenizer.pad, corpus.tokenizer.eos
    expected = [t for p, c in PAIRS for t in (*encode(p), pad, *encode(c)[1:], eos)]
    assert (result["pairs"], corpus.train[:].tolist()) == (3, expected)


def test_mistakes_are_named(calm, tmp_path):
    pairs, out = write(tmp_path / "a.jsonl", ["prompt", "completion"]), ("--out", tmp_path / "data")
    (text := tmp_path / "b.txt").write_text("plain")
    assert "Prepare them apart" in calm.refused("prepare", pairs, text, *out)
    assert "'q' and 'completion'" in calm.refused("prepare", pairs, "--prompt-field", "q", *out)
    assert "no chat template" in calm.refused("prepare", pairs, "--chat", *out)
