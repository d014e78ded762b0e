"""Hugging Face's GPTQ and AWQ layouts, packed here with Python's integers."""

import json

import numpy as np
import pytest
import safetensors.numpy
from helpers import hugging_face_folder

import calm_jax
from calm_jax.io.tensors import read_tensors
from calm_jax.weights import LowBit

WIDTH, HIDDEN = 64, 96


def pack(rows, bits):
    """Each row as one long number, lowest field first, cut into int32."""
    numbers = (sum(int(value) << bits * i for i, value in enumerate(row)) for row in rows)
    size = rows.shape[1] * bits // 8
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


def module(settings, inputs, outputs, rng):
    """Its tensors, and the weight of [outputs, inputs] that they stand for."""
    bits, size = settings["bits"], settings["group_size"]
    groups = np.arange(inputs) // (size if size > 0 else inputs)
    groups = rng.permutation(groups) if settings.get("desc_act") else groups
    integers = rng.integers(2**bits, size=(inputs, outputs))
    zeros = rng.integers(2**bits, size=(groups.max() + 1, outputs))
    scales = np.float16(rng.uniform(0.1, 0.5, zeros.shape) / 2**bits)
    if settings["quant_method"] == "awq":
        places = (np.arange(0, outputs, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
        tensors = {"qweight": pack(integers[:, places], 4), "qzeros": pack(zeros[:, places], 4)}
    else:
        stored = zeros if settings.get("checkpoint_format") else (zeros - 1) % 2**bits
        tensors = {"qweight": pack(integers.T, bits).T.copy(), "qzeros": pack(stored, bits)}
        if "meta" in settings:  # GPTQModel takes a constant from whole words
            ones = pack(np.ones_like(zeros), bits)
            words = [0x24924924, 0x92492492, 0x49249249] if bits == 3 else ones.view("u4")
            constants = np.resize(np.uint32(words), ones.shape)
            tensors["qzeros"] = (pack(zeros, bits).view("u4") - constants).view("i4")
        tensors |= {"g_idx": np.int32(groups), "bias": np.zeros(outputs, np.float16)}
    weight = np.float32(integers - zeros[groups]) * np.float32(scales)[groups]
    return tensors | {"scales": scales}, weight.T


def checkpoint(parent, settings):
    """A Llama of one layer, and its tensors once expanded."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "head_dim": 32}
    folder = hugging_face_folder(
        "llama3", parent, **sizes, num_hidden_layers=1, quantization_config=settings
    )
    rng, layer = np.random.default_rng(0), "model.layers.0"
    norms = "model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
    tensors = {f"{name}.weight": np.ones(WIDTH, np.float16) for name in norms}
    tensors["model.embed_tokens.weight"] = np.float16(rng.normal(size=(99, WIDTH)))
    expanded = dict(tensors)
    for name, shape in {
        **{f"self_attn.{letter}": (WIDTH, WIDTH) for letter in "qo"},
        **{f"self_attn.{letter}": (WIDTH, 32) for letter in "kv"},
        **{f"mlp.{word}": (WIDTH, HIDDEN) for word in ("gate", "up")},
        "mlp.down": (HIDDEN, WIDTH),
    }.items():
        parts, expanded[f"{layer}.{name}_proj.weight"] = module(settings, *shape, rng)
        tensors |= {f"{layer}.{name}_proj.{key}": part for key, part in parts.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder, expanded


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ,
        GPTQ | {"bits": 3, "desc_act": True},
        GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"},
        GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}},
        GPTQ | {"bits": 3, "meta": {"quantizer": ["gptqmodel:5.0.0"]}},
        AWQ,
        AWQ | {"backend": "auto", "zero_point": False},
    ],
    ids=["gptq", "3 bits in act-order", "one group", "words", "3-bit words", "awq", "awq auto"],
)
def test_a_checkpoint_stays_packed_and_holds_its_weights(calm, tmp_path, settings):
    folder, expected = checkpoint(tmp_path, settings)
    weight = calm_jax.load(folder).model.backbone.layers[0].mlp.down.weight
    assert isinstance(weight, LowBit)
    assert weight.code.bits == settings["bits"]
    calm("export", folder, "--format", "hf", "--out", tmp_path / "expanded")
    found = read_tensors(tmp_path / "expanded")
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "gemv"}, "version = gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"group_size": 16}, "multiples of 32"),
        ({"group_size": 64}, "do not fit"),
        (None, "lack"),
    ],
)
def test_settings_that_would_be_misread_are_refused(calm, tmp_path, change, cause):
    folder, _ = checkpoint(tmp_path, AWQ)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = change and AWQ | change
    (folder / "config.json").write_text(json.dumps(config))
    assert cause in calm.refused("generate", folder, "--prompt", "w1")
