"""lm-evaluation-harness on local task files."""

import json

import numpy as np
import pytest
from helpers import hugging_face_folder, python, reference
from scipy import special
from test_reasoning import stand_in

import calm_jax

pytest.importorskip("lm_eval", reason="needs the harness extra")

from lm_eval.api.instance import Instance

from calm_jax.harness import HarnessModel

pytestmark = pytest.mark.harness


def requests(*arguments):
    return [Instance("loglikelihood", {}, one, 0) for one in arguments]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hugging_face_folder("llama3", tmp_path_factory.mktemp("harness"))


def test_likelihoods_are_those_of_transformers(llama):
    trace, model = np.load(reference("llama3") / "trace.npz"), HarnessModel(llama, dtype="float32")
    tokens, logits = trace["tokens"][0].tolist(), trace["logits"][0]
    each = special.log_softmax(logits, -1)[np.arange(39), tokens[1:]]
    likeliest = [int(logits[8].argmax())]
    cases = [(None, tokens[:a], tokens[a:b]) for a, b in [(1, 40), (30, 35), (3, 4)]]
    *found, greedy = model._loglikelihood_tokens([*cases, (None, tokens[:9], likeliest)])
    expected = [each.sum(), each[29:34].sum(), each[2]]
    assert [score for score, _ in found] == pytest.approx(expected, abs=1e-3)
    assert greedy[1] and not found[0][1]
    [[rough, _]] = HarnessModel(llama, kv="k2v2-tokenwise")._loglikelihood_tokens(cases[:1])
    assert rough != pytest.approx(expected[0], abs=0.01)


def test_calm_generates_and_has_no_likelihoods():
    model = HarnessModel(reference("energy-k2-gqa") / "calm")
    assert model.generate_until(requests(("w1 w2", {"until": ["\n"], "max_gen_toks": 4})))[0]
    with pytest.raises(calm_jax.InputError, match="only draws samples"):
        model.loglikelihood(requests(("w1", " w2")))


def test_new_tokens_that_fill_the_context_are_refused(llama):
    with pytest.raises(calm_jax.InputError, match="no room for a prompt"):
        HarnessModel(llama, max_length=32).generate_until(requests(("w1", {"max_gen_toks": 32})))


def test_settings_that_do_nothing_change_nothing(llama):
    model, plain = HarnessModel(llama), {"max_gen_toks": 4, "temperature": 0.7}
    neutral = plain | {"num_beams": 1, "top_k": 0, "repetition_penalty": 1.0, "top_p": None}
    first, second = model.generate_until(requests(("w1", plain), ("w1", neutral)))
    assert first and first == second
    with pytest.raises(calm_jax.InputError, match="num_beams"):
        model.generate_until(requests(("w1", plain | {"num_beams": 4})))


def test_a_task_gets_what_follows_the_thinking(tmp_path):
    model = HarnessModel(stand_in(tmp_path / "model"))
    options = {"until": ["Question:", "\n\n", " STOP"], "max_gen_toks": 16}
    asked = requests(("<reply>", options), ("<reply><think>", options))
    assert model.generate_until(asked) == ["The answer is 5."] * 2
    assert model.generate_until(requests(("<reply>", options | {"max_gen_toks": 2}))) == [""]


def test_the_command_writes_logs_that_can_be_scored(calm, llama, tmp_path, monkeypatch):
    loaded, prompts = calm_jax.load(llama), ["w1 w2", "w5 w6 w7", "w9"]
    options = {"temperature": 0, "max_new_tokens": 3}
    outputs = calm_jax.generate(loaded.model, loaded.tokenizer, prompts, **options).outputs
    golds = [outputs[0].text, outputs[1].text, "none"]
    (tmp_path / "rows.json").write_text(
        json.dumps([{"q": q, "a": a} for q, a in zip(prompts, golds, strict=True)])
    )
    task = {"task": "mine", "dataset_path": "json", "test_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.json")}}}
    task |= {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "output_type": "generate_until"}
    task |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 3}}
    (tmp_path / "mine.yaml").write_text(
        json.dumps(task | {"metric_list": [{"metric": "exact_match"}]})
    )
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    model = "--model", "calm", "--model_args", f"pretrained={llama}"
    logs = "--log_samples", "--output_path", tmp_path / "logs"
    python("-m", "calm_jax", "harness", *model, "--tasks", tmp_path / "mine.yaml", *logs)
    [system] = calm("score", tmp_path / "logs")["systems"].values()
    assert system["correct"] == 2
