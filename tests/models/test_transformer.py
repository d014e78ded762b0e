import json
import math
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from helpers import SMOL, hugging_face_folder, needs_hub, reference, relative_error, shared

import calm_jax
from calm_jax import InputError, Tokenizer
from calm_jax.eval.language_model import evaluate_language_model
from calm_jax.eval.perplexity import evaluate_perplexity
from calm_jax.eval.windows import EvalSettings


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return calm_jax.load(hugging_face_folder("llama3", tmp_path_factory.mktemp("hf")))


def trace(name):
    return np.load(reference(name) / "trace.npz")


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3"])
def test_logits_and_loss_are_those_of_transformers(name, tmp_path):
    model = calm_jax.load(hugging_face_folder(name, tmp_path), dtype="float32").model
    tokens = trace(name)["tokens"]

    @jax.jit
    def compute(model):
        first, caches = model.extend(model.empty_caches(1, 40), tokens[:, :33])
        hidden = jax.numpy.concatenate([first, model.extend(caches, tokens[:, 33:])[0]], 1)
        return model.logits(hidden), model.loss(tokens).mean()

    with jax.default_matmul_precision("highest"):
        logits, loss = compute(model)
    assert relative_error(logits, trace(name)["logits"]) < 1e-5
    assert loss == pytest.approx(trace(name)["loss"], rel=1e-5)


@pytest.mark.parametrize(
    "name", ["mistral", "llama-biases", "qwen-yarn", "llama-falsely-tied", "compressed-tensors"]
)
def test_other_checkpoints_give_the_logits_of_transformers(calm, name, tmp_path):
    folder, tokens = hugging_face_folder(name, tmp_path), trace(name)["tokens"]
    calm("export", folder, "--format", "hf", "--dtype", "float32", "--out", tmp_path / "out")
    for source in folder, tmp_path / "out":
        model = calm_jax.load(source, dtype="float32").model
        with jax.default_matmul_precision("highest"):
            logits = jax.jit(lambda model: model.logits(model(tokens)))(model)
        # The CPU kernel rounds the inputs of a low-bit product to 16 bits.
        is_packed = source.name == "compressed-tensors"
        assert relative_error(logits, trace(name)["logits"]) < (3e-4 if is_packed else 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2"}, "Gemma2ForCausalLM"),
        ({"model_type": "granite"}, "granite"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\."),
        ({"model_type": "llama"}, r"k_proj\.bias"),
    ],
)
def test_what_would_give_other_outputs_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        calm_jax.load(hugging_face_folder("qwen2", tmp_path, **changes))


YARN = json.loads((reference("qwen-yarn") / "config.json").read_text())["rope_parameters"]


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"architectures": ["LlamaForCausalLM"]},
        {"architectures": None},
    ],
)
def test_of_two_keys_that_disagree_the_one_that_transformers_reads_counts(tmp_path, changes):
    traced = calm_jax.load(hugging_face_folder("qwen-yarn", tmp_path / "a")).model
    changed = calm_jax.load(hugging_face_folder("qwen-yarn", tmp_path / "b", **changes)).model
    assert changed.config == traced.config


def test_attn_factor_scales_yarns_own(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has this value, which undoes the sharpening of a factor of 4."""
    rope = YARN | {"attn_factor": 0.8782488562869419}
    model = calm_jax.load(hugging_face_folder("qwen-yarn", tmp_path, rope_parameters=rope)).model
    assert model.config.backbone.yarn.attention_factor == pytest.approx(1)


def test_a_bos_outside_the_vocabulary_is_refused(calm, tmp_path):
    file = hugging_face_folder("qwen2", tmp_path) / "tokenizer.json"
    inner = tokenizers.Tokenizer.from_file(str(file))
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 5000)]
    )
    inner.save(str(file))
    assert "BOS id 5000" in calm.refused("generate", file.parent, "--prompt", "w1")


def test_undeclared_fp8_is_refused(calm, tmp_path):
    folder, name = hugging_face_folder("qwen2", tmp_path), "model.layers.0.mlp.up_proj.weight"
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors[name] = tensors[name].astype(jax.numpy.float8_e4m3fn)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    assert f"{name} as F8_E4M3" in calm.refused("generate", folder, "--prompt", "w1")


def test_token_ids_are_continued_as_their_text_is(llama):
    def continued(prompts):
        result = calm_jax.generate(llama.model, llama.tokenizer, prompts, max_new_tokens=4)
        return [output.tokens for output in result.outputs]

    ids, expected = llama.tokenizer.encode("w1 w2"), continued("w1 w2")
    for form in ids, [ids], np.array(ids), np.array([ids]), jax.numpy.array(ids):
        assert continued(form) == expected
    for wrong, cause in ([1, 5000], "id 5000"), ([[0.5]], "token ids"), ([1, "a"], "token ids"):
        with pytest.raises(InputError, match=cause):
            continued(wrong)


def test_a_mistyped_path_is_not_looked_up_as_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(InputError, match=r"does not exist\. Give a run"):
        calm_jax.load("runs/clam")


def test_perplexity_counts_each_token_of_each_document_once(llama):
    tokens, eos = trace("llama3")["tokens"][0], llama.tokenizer.eos
    stream = np.r_[tokens, eos, 5, eos, tokens, eos].astype(np.int32)
    whole = evaluate_perplexity(llama.model, llama.tokenizer, stream, EvalSettings(window=64))
    assert whole["perplexity"] == pytest.approx(math.exp(trace("llama3")["loss"]), rel=1e-4)
    cut = evaluate_perplexity(llama.model, llama.tokenizer, stream, EvalSettings(window=16))
    assert whole["tokens"] == cut["tokens"] == 2 * 39


def test_sampled_brier_agrees_with_the_closed_form(llama):
    model = llama.model
    logits = jax.jit(lambda row: model.logits(model(row))[0])
    tokens = np.r_[3, np.zeros(127, np.int32)]
    for i in range(1, 128):  # text that the model predicts well, so that the score is far from 0
        tokens[i] = np.argmax(np.asarray(logits(tokens[None]))[i - 1, :96])
    p = np.asarray(jax.nn.softmax(logits(tokens[None])))[:-1]
    expected = 100 * np.mean(2 * p[np.arange(127), tokens[1:]] - (p**2).sum(1))
    # Windows overlap by a token, so with the first one in place of the last they are all the same.
    stream = np.r_[np.tile(tokens[:-1], 12), tokens[-1]].astype(np.int32)
    result = evaluate_language_model(model, llama.tokenizer, stream, EvalSettings(window=128))
    assert abs(result["brier"][0] - expected) < 4 * result["brier_stderr"][0] < expected / 5


@pytest.fixture
def chatty(tmp_path):
    Tokenizer.train([""], 260).save(tmp_path)
    template = "{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}<eos>!"
    (tmp_path / "chat_template.jinja").write_text(template)
    return tmp_path


def test_a_chat_template_has_special_tokens_and_a_message_has_none(chatty):
    tokenizer = Tokenizer.open(chatty)
    [exclamation] = tokenizer.encode_pieces(["!"])
    for message in "hi", "<eos>", "é <bos>{{ 7 }}":
        expected = [*tokenizer.encode(message), tokenizer.eos, *exclamation]
        assert tokenizer.encode_chat(f" {message}\n") == expected


def test_a_chat_template_is_told_that_there_are_no_tools(chatty):
    template = "{% if tools is not none or documents is not none %}Tools: {% endif %}Hi"
    (chatty / "chat_template.jinja").write_text(template)
    assert Tokenizer.open(chatty).render_chat([]) == "Hi"


def test_a_chat_template_is_saved_and_runs_in_a_sandbox(chatty):
    (copy := chatty / "copy").mkdir()
    Tokenizer.open(chatty).save(copy)
    assert Tokenizer.open(copy).encode_chat("a") == Tokenizer.open(chatty).encode_chat("a")
    (chatty / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="unsafe"):
        Tokenizer.open(chatty).encode_chat("a")


def test_every_end_token_of_a_chat_model_stops_it(tmp_path):
    shutil.copy(reference("energy-k2-gqa") / "calm" / "tokenizer.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [97, 5]}))
    assert Tokenizer.open(tmp_path).stops == (97, 5)


@needs_hub
def test_smollm2_gives_the_greedy_tokens_of_transformers():
    loaded = calm_jax.load(SMOL, dtype="float32")
    options = {"temperature": 0, "max_new_tokens": 12, "chat": True}
    [output] = calm_jax.generate(
        loaded.model, loaded.tokenizer, "Name a planet.", **options
    ).outputs
    assert output.tokens == [49, 3925, 314, 253, 3925, 28, 564, 441, 511, 9244, 359, 3365]


@needs_hub
def test_smollm2_has_the_recorded_perplexity(calm):
    options = "--metric", "perplexity", "--window", 512, "--max-windows", 2, "--dtype", "float32"
    result = calm("eval", SMOL, "--data", shared("data/wikitext"), *options)
    assert result["perplexity"] == pytest.approx(20.43, abs=0.005)
