"""Drawing from stand-ins that say a given script, since each of its pieces predicts the next."""

import datetime
import itertools
import json
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import calm_jax
from calm_jax import InputError, Tokenizer
from calm_jax.answers.tasks.task import open_task
from calm_jax.settings.tasks import Prompting

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}<reply>"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
THOUGHT = "\nQuestion: is it 7?\nThe answer is 7. STOP"
SCRIPT = "<reply>", "<think>", THOUGHT, "</think>", "\n\nThe answer is 5.", " STOP now", "<eos>"


def stand_in(folder, script=SCRIPT, template=TEMPLATE, special=(), **generation):
    folder.mkdir()
    Tokenizer.train([""], 260).save(folder)
    pieces = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    pieces.add_special_tokens(["<reply>", *special])
    pieces.add_tokens([piece for piece in SCRIPT[1:-1] if piece not in special])
    pieces.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text(json.dumps(generation))

    size = pieces.get_vocab_size()
    head = np.zeros((size, size), np.float32)
    for this, following in itertools.pairwise(script):
        if this and following:
            head[pieces.encode(following).ids[-1], pieces.encode(this).ids[-1]] = 5
    tensors = {"model.embed_tokens": np.eye(size), "lm_head": head, "model.norm": np.ones(size)}
    layer = {f"{name}_layernorm": np.ones(size) for name in ("input", "post_attention")}
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        layer[f"{name}_proj"] = np.zeros((8, size))
    layer |= {f"{name}_proj": np.zeros((size, 8)) for name in ("self_attn.o", "mlp.down")}
    tensors |= {f"model.layers.0.{name}": x for name, x in layer.items()}
    tensors = {f"{name}.weight": np.float32(x) for name, x in tensors.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": size, "hidden_size": size}
    config |= {"intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config |= {"head_dim": 8, "max_position_embeddings": 512, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def task(tmp_path):
    rows = [{"question": "How many?", "gold": ["five", "5"]}, {"question": "One?", "gold": "1"}]
    (tmp_path / "task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "task.jsonl"


@pytest.fixture
def draw(calm, task, tmp_path):
    def draw(model, *options):
        options = "--task", task, "--shard", "0/2", "--attempts", 1, "--chat", *options
        status, _, error = calm.run("sample", model, *options, "--out", tmp_path / "bank.jsonl")
        assert status == 0, error
        return json.loads((tmp_path / "bank.jsonl").read_text().splitlines()[-1]) | {"said": error}

    return draw


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_the_thinking_is_neither_stopped_nor_graded(draw, tmp_path, special, opening):
    model = stand_in(tmp_path / "model", template=TEMPLATE + opening, special=special)
    row = draw(model, "--shots", 1)
    assert row["text"] == "".join(SCRIPT[1:-1])
    assert (row["answer"], row["correct"], row["stop_reason"]) == ("5", True, "eos")


def test_a_model_that_thinks_outside_a_chat_has_room_to_finish(calm, task, tmp_path):
    """Its 40 tokens of thought exceed the 32 that follow one-line examples."""
    letters = [chr(code) for code in (*range(ord("a"), ord("z") + 1), *range(ord("A"), ord("O")))]
    model = stand_in(tmp_path / "model", (":", "<think>", *letters, *SCRIPT[3:5], "<eos>"))
    bank = tmp_path / "bank.jsonl"
    for attempts in 1, 2:
        options = "--task", task, "--shots", 1, "--attempts", attempts, "--out", bank
        assert calm("sample", model, *options)["new_rows"] == 1
    rows = [json.loads(line) for line in bank.read_text().splitlines()]
    assert [(row["answer"], row["correct"]) for row in rows] == [("5", True)] * 2


def test_a_stop_string_counts_only_after_the_thinking(draw, tmp_path):
    row = draw(stand_in(tmp_path / "model"), "--stop", "STOP")
    assert (row["text"], row["stop_reason"]) == ("".join(SCRIPT[1:-2]) + " ", "stop")


def test_thinking_can_be_switched_off(draw, tmp_path):
    assert draw(stand_in(tmp_path / "model"), "--thinking", "off")["text"] == "".join(SCRIPT[4:-1])


ENDLESS = *SCRIPT[:3], THOUGHT, None, "\n", " STOP now", *SCRIPT[4:5], "<eos>"


def test_endless_thinking_is_wrong_and_reported(draw, tmp_path):
    row = draw(stand_in(tmp_path / "model", ENDLESS))
    assert (row["answer"], row["correct"], row["stop_reason"]) == (None, False, "length")
    assert len(row["tokens"]) > 400 and "CUT OFF" in row["said"]


def test_a_budget_closes_the_thinking(draw, tmp_path):
    row = draw(stand_in(tmp_path / "model", ENDLESS), "--thinking-budget", 41)
    assert row["text"].startswith(f"<think>{THOUGHT * 40}\n</think>\n\n") and row["correct"]


def test_recommended_settings_give_way_to_flags(draw, tmp_path):
    model = stand_in(tmp_path / "model", temperature=0.6, top_p=0.95, top_k=20)
    row = draw(model, "--recommended", "--top-k", 5, "--min-p", 0.1)
    assert row["system"] == "model T=0.6 top-k=5 top-p=0.95 min-p=0.1 chat"


def test_a_templates_arguments_and_its_date(draw, tmp_path):
    template = "{% generation %}{{ strftime_now('%Y') }} {{ effort }}{% endgeneration %}" + TEMPLATE
    model, prompts = stand_in(tmp_path / "model", template=template), []
    options = "--system-prompt", "Be brief.", "--chat-arguments", '{"effort": "low"}'

    def recording(self, *arguments, encode=Tokenizer.encode_chat):
        prompts.append(self.decode(ids := encode(self, *arguments)))
        return ids

    with mock.patch.object(Tokenizer, "encode_chat", recording):
        with mock.patch("calm_jax.sample.bank.datetime") as clock:
            clock.date.today.return_value = datetime.date(1999, 1, 1)
            draw(model, *options)
        draw(model, *options, "--attempts", 2)
    [prompt] = {prompt for prompt in prompts if "How many?" in prompt}
    assert prompt.startswith("1999 lowsystem: Be brief.\nuser: How many?")


def test_a_template_file_replaces_the_frame(task, tmp_path):
    (template := tmp_path / "prompt.txt").write_bytes(
        b"\xef\xbb\xbfSolve {question} in \\boxed{}.\r\n"
    )
    opened = open_task(task, prompting=Prompting(template=template))
    assert opened.prompt(opened.questions[0]) == "Solve How many? in \\boxed{}."
    template.write_text("No place")
    with pytest.raises(InputError, match=r"no \{question\}"):
        calm_jax.draw_bank("none", task, attempts=1, out=tmp_path / "a.jsonl", template=template)
