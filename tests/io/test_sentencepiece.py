"""Tokenizers in the manner of Llama 2's: a space before every text, and bytes for the unknown."""

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers

from calm_jax import Tokenizer
from calm_jax.data.tokenize import tokenize
from calm_jax.decode.signals import Observed
from calm_jax.decode.transcript import Transcript
from calm_jax.text.readers import Piece


@pytest.fixture
def inner():
    words = ["<unk>", "▁", "a", "b", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {word: i for i, word in enumerate(words)}
    model = models.BPE(vocabulary, [("▁", "b")], unk_token="<unk>", byte_fallback=True)
    inner = tokenizers.Tokenizer(model)
    inner.add_special_tokens(["<unk>", "</s>"])
    inner.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return inner


@pytest.mark.parametrize("completion", ["b", " b", "\nb"])
def test_a_completion_gains_no_space(inner, completion):
    tokenizer = Tokenizer(inner)
    [(_, tokens)] = tokenize([Piece(completion, True, True, "a")], tokenizer)
    assert tokenizer.decode(tokens.tolist()) == "a" + completion


@pytest.mark.parametrize("name", ["a", "<unk>"])
def test_a_token_that_text_can_produce_is_no_pad(inner, name):
    assert Tokenizer(inner, pad=name).pad == inner.token_to_id("[PAD]")


@pytest.mark.parametrize(
    ("drawn", "limit", "stop", "text", "count"),
    [("中文字符中文", 16, [], "中文字符中", 16), ("b\n😀😀😀", 12, ["\n"], "b", 2)],
)
def test_a_cut_character_spoils_no_other(inner, drawn, limit, stop, text, count):
    tokenizer, pieces = Tokenizer(inner), []
    tokens = np.array(tokenizer.encode_sequels([drawn])).T
    prompts = [tokenizer.encode("é")]
    transcript = Transcript(tokenizer, prompts, limit, stop, lambda _, x: pieces.append(x))
    for end in range(4, 20, 4):
        transcript.update(0, Observed(tokens[:end], np.ones(end), np.zeros(end), {}))
    assert "".join(pieces) == transcript.outputs[0].text == text
    assert len(transcript.outputs[0].tokens) == count
