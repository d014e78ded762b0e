"""Hugging Face checkpoints of the Llama family, read and written."""

from typing import Any

from calm_jax.config import from_dict
from calm_jax.errors import InputError
from calm_jax.io import llama
from calm_jax.io.naming import LLAMA, from_torch, to_torch
from calm_jax.io.stored import Checkpoint, Stored, array_shapes
from calm_jax.io.tensors import read_tensors
from calm_jax.models import TransformerConfig
from calm_jax.paths import Path

# What each one's backbone has that Llama's lacks.
ARCHITECTURES = {
    "LlamaForCausalLM": {"qkv_bias": False, "qk_norm": False},
    "Qwen2ForCausalLM": {"qkv_bias": True, "qk_norm": False},
    "Qwen3ForCausalLM": {"qkv_bias": False, "qk_norm": True},
}

_KEYS = {"vocab_size": "vocab_size", "tied": "tie_word_embeddings", "packing": "packing"}
_RENAMES = {
    r"^embedding": "model.embed_tokens",
    r"^output": "lm_head",
    r"^backbone": "model",
    **LLAMA,
}


def read(folder: Path, settings: dict[str, Any]) -> Stored:
    backbone = llama.read_backbone(settings, folder) | ARCHITECTURES[llama.architecture(settings)]
    raw = {"packing": "paper", **llama.ours(settings, _KEYS), "backbone": backbone}
    config = from_dict(TransformerConfig, raw)
    tensors = read_tensors(folder)
    if config.tied and "lm_head.weight" in tensors:  # a tied tensor is under either name, or both
        tensors.setdefault("model.embed_tokens.weight", tensors.pop("lm_head.weight"))
    return Stored(config, None, from_torch(tensors, array_shapes(config, None), _RENAMES))


def write(stored: Stored, out: Path) -> dict[Path, Checkpoint]:
    config = stored.config
    if not isinstance(config, TransformerConfig):
        raise InputError(
            f"Hugging Face's format has no place for a model of kind {config.kind}. "
            "Use --format original."
        )
    traits = {"qkv_bias": config.backbone.qkv_bias, "qk_norm": config.backbone.qk_norm}
    name = next((name for name, its in ARCHITECTURES.items() if its == traits), None)
    if name is None:
        raise InputError("No Hugging Face architecture has both qkv_bias and qk_norm.")
    settings = {
        "architectures": [name],
        "model_type": name.removesuffix("ForCausalLM").lower(),
        **llama.theirs(config, _KEYS),
        **llama.write_backbone(config.backbone),
    }
    return {out: Checkpoint(settings, to_torch(stored.arrays, _RENAMES))}
