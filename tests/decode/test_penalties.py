import json

import jax
import numpy as np
import pytest
from helpers import hugging_face_folder, random_block, random_calm, random_transformer

import calm_jax
from calm_jax import InputError, generate
from calm_jax.study.grid import read_study
from calm_jax.study.run import StudyFolder

PROMPT = [5, 6, 7, 8, 9, 10, 11, 12]
# What `transformers` 5.27.1 draws greedily after it from tests/data/llama3, with a penalty of 1.3.
THEIRS = [83, 16, 16, 35, 34, 54, 38, 79, 45, 91, 64, 32, 13, 5, 63, 86, 79]
THEIRS += [79, 79, 4, 31, 3, 67, 35, 46, 19, 35, 35, 35, 35, 34, 86, 69, 47]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hugging_face_folder("llama3", tmp_path_factory.mktemp("penalties"))


@pytest.fixture(scope="module")
def tokenizer(llama):
    return calm_jax.Tokenizer.open(llama)


def test_the_repetition_penalty_gives_the_greedy_tokens_of_transformers(calm, llama, tmp_path):
    text = " ".join(f"w{token}" for token in PROMPT)
    flags = "--temperature", 0, "--repetition-penalty", 1.3, "--max-new-tokens", len(THEIRS)
    [output] = calm("generate", llama, "--prompt", text, *flags)["outputs"]
    assert output["tokens"] == THEIRS

    (tmp_path / "quiz.csv").write_text(f"question,gold\n{text},7\n")
    (tmp_path / "frame.txt").write_text("{question}")
    task = "--task", tmp_path / "quiz.csv", "--template", tmp_path / "frame.txt"
    command = "sample", llama, *task, "--attempts", 1, "--out", tmp_path / "bank.jsonl"
    assert "repetition-penalty=1.3" in calm(*command, *flags)["system"]
    assert json.loads((tmp_path / "bank.jsonl").read_text())["tokens"] == THEIRS
    assert "repetition_penalty was 1.3" in calm.refused(*command, *flags[:2])


def penalise_by_hand(logits, prompt, drawn, repetition, presence):
    for token in {*prompt, *drawn}:
        logits[token] *= 1 / repetition if logits[token] > 0 else repetition
        logits[token] -= presence * (token in drawn)


def greedy_by_hand(model, prompt, count, filler, repetition, presence):
    size, drawn = model.block_size, []
    start = [filler] * (-len(prompt) % size) + prompt

    @jax.jit
    def logits_after(tokens, block, before):
        return model.logits(model(tokens[None])[0, block - 1], *before)

    while len(drawn) < count:
        tokens = np.pad(start + drawn, (0, 64 - len(start + drawn)))
        block, place = divmod(len(start + drawn), size)
        logits = np.array(logits_after(tokens, block, list(tokens[block * size :][:place])))
        penalise_by_hand(logits, prompt, drawn, repetition, presence)
        drawn.append(int(logits.argmax()))
    return drawn


@pytest.mark.parametrize("build", [random_transformer, random_block])
def test_each_sequence_of_a_batch_is_penalised_for_its_own_tokens(tokenizer, build):
    """The third prompt takes over a slot, and so must not inherit what was seen there."""
    model, prompts = build(), [PROMPT[:5], PROMPT[2:], [20, 21, 22]]
    settings = {"temperature": 0, "max_new_tokens": 40, "batch_size": 2}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.7}
    outputs = generate(model, tokenizer, prompts, **settings, **penalties).outputs
    filler = tokenizer.filler(model.packing)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert output.tokens == greedy_by_hand(model, prompt, 40, filler, 1.2, 0.7)


STUDY = """
{task: quiz.csv, template: frame.txt, questions: 1, tuning_questions: 1, attempts: 4,
 max_new_tokens: 24, decoding: {top_k: 2, repetition_penalty: 3, presence_penalty: 2, step: 2}}
"""


@pytest.mark.parametrize("strategy", ["independent", "search"])
def test_a_study_draws_the_likeliest_after_the_penalties(llama, tokenizer, tmp_path, strategy):
    """A search forks attempts that differ, so each must take its parent's tokens along."""
    text = " ".join(f"w{token}" for token in PROMPT)
    (tmp_path / "quiz.csv").write_text(f"question,gold\n{text},7\n{text},8\n")
    (tmp_path / "frame.txt").write_text("{question}")
    (tmp_path / "study.yaml").write_text(STUDY)
    keys = [f"models={llama}", f"decoding.strategy={strategy}"]
    plan = read_study(str(tmp_path / "study.yaml"), keys)
    StudyFolder(plan, tmp_path / "out", lambda job, *rest: job(*rest)).run()

    model = calm_jax.load(llama).model
    logits_of = jax.jit(lambda tokens: model.logits(model(tokens[None])[0]))
    [bank] = tmp_path.glob("out/cells/*/bank.jsonl")
    replies = [json.loads(line)["tokens"] for line in bank.read_text().splitlines()]
    assert len(set(map(tuple, replies))) > 1
    for drawn in replies:
        table = np.array(logits_of(np.pad(PROMPT + drawn, (0, 24 - len(drawn)))))
        for place, token in enumerate(drawn):
            logits = table[len(PROMPT) + place - 1, : tokenizer.rows_needed(1)]
            penalise_by_hand(logits, PROMPT, drawn[:place], 3, 2)
            assert token in np.argsort(logits)[-2:]


def test_a_model_without_logits_refuses_them(tokenizer):
    with pytest.raises(InputError, match="`presence_penalty` need logits"):
        generate(random_calm(), tokenizer, PROMPT, presence_penalty=0.5)
