"""Checkpoints of the authors' PyTorch release, translated to our configs and names."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from calm_jax.config import from_dict
from calm_jax.errors import InputError
from calm_jax.io.stored import Stored
from calm_jax.io.tensors import read_tensors
from calm_jax.models import AutoencoderConfig, CalmConfig
from calm_jax.paths import Path
from calm_jax.storage import read_json

Tensors = dict[str, np.ndarray]

CONFIG_NAME = "config.json"

# Tied and duplicated tensors may be stored under either name or both.
_ALIASES = {
    "mlp_generator.": "generative_head.",
    "decoder.lm_head_weight": "encoder.embed_tokens.weight",
}
_REQUIRED = {"hidden_act": "silu", "rope_scaling": None, "attention_bias": False, "mlp_bias": False}

# Their module → ours, applied in order.
_RENAMES = {
    r"^ae_model\.": "autoencoder.",
    r"(encoder|transformer)\.embed_tokens": "embedding",
    r"squeeze_layer": "squeeze",
    r"expand_layer": "expand",
    r"hidden_to_latent": "to_latent",
    r"latent_to_hidden": "from_latent",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"layernorm": "norm",
    r"self_attn\.q_proj": "attention.queries",
    r"self_attn\.k_proj": "attention.keys",
    r"self_attn\.v_proj": "attention.values",
    r"self_attn\.o_proj": "attention.out",
    r"(gate|up|down)_proj": r"\1",
    r"^transformer\.": "backbone.",
    r"^embed_proj\.0": "compressor.up",
    r"^embed_proj\.2": "compressor.down",
    r"^embed_proj\.3": "compressor.norm",
    r"^generative_head\.": "head.",
    r"noise_embd": "noise_in",
    r"hidden_embd": "state_in",
    r"norm_noise": "noise_norm",
    r"norm_hidden": "state_norm",
    r"final_layer\.in_ln": "out_norm",
    r"final_layer\.linears\.0": "out_hidden",
    r"final_layer\.linears\.2": "out",
    r"mlp_blocks": "blocks",
    r"in_ln": "norm",
    r"linears\.2": "mix",
    r"norm\.weight$": "norm.scale",
}


def read_original(folder: Path) -> Stored:
    settings = read_json(folder / CONFIG_NAME)
    architecture = str((settings.get("architectures") or ["unnamed"])[0])
    if architecture not in ("Autoencoder", "EnergyTransformer"):
        raise InputError(
            f"{folder} has the architecture {architecture}. "
            "Autoencoder and EnergyTransformer can be loaded."
        )
    for key, supported in _REQUIRED.items():
        if settings.get(key, supported) != supported:
            raise InputError(
                f"{folder} has {key} = {settings[key]}; only {supported} is supported."
            )
    tensors = read_tensors(folder)
    try:
        arrays = translate(tensors)
        if architecture == "Autoencoder":
            return Stored(_autoencoder_config(arrays, "", settings), None, arrays)
        # `ae_path` is usually stale, and the checkpoint carries the autoencoder anyway.
        autoencoder = _autoencoder_config(arrays, "autoencoder.", {})
        return Stored(_calm_config(settings, arrays, autoencoder), autoencoder, arrays)
    except KeyError as missing:
        raise InputError(f"The checkpoint {folder} lacks {missing}.") from None


def translate(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Tensors, or their gradients, under our names and in our layout."""
    canonical = {}
    for name, tensor in tensors.items():
        for alias, primary in _ALIASES.items():
            name = name.replace(alias, primary)
        if not name.endswith("rotary_emb.inv_freq"):
            canonical[name] = tensor
    arrays = {}
    for name, tensor in _split_stages(canonical).items():
        for theirs, ours in _RENAMES.items():
            name = re.sub(theirs, ours, name)
        is_linear = tensor.ndim == 2 and not name.endswith("embedding.weight")
        arrays.update(_split_fused(name, tensor.T if is_linear else tensor))
    return _stack_layers(arrays)


def _split_stages(tensors: Tensors) -> Tensors:
    """Names the two halves of the autoencoder's layers. The original never runs an odd last one."""
    stages = {"encoder": ("token", "block"), "decoder": ("block", "token")}
    for side, (first, second) in stages.items():
        pattern = re.compile(rf"{side}_layers\.(\d+)")
        half = len({m[1] for name in tensors if (m := pattern.search(name))}) // 2
        renamed = {}
        for name, tensor in tensors.items():
            if not (match := pattern.search(name)):
                renamed[name] = tensor
            elif (index := int(match[1])) < 2 * half:
                stage = first if index < half else second
                renamed[pattern.sub(f"{stage}_layers.{index % half}", name)] = tensor
        tensors = renamed
    return tensors


def _split_fused(name: str, array: np.ndarray) -> Tensors:
    """A head block's two double-width linear maps, as our four square ones."""
    block, _, part = name.partition(".linears.")
    if part == "0.bias":
        return {f"{block}.from_state.bias": array}
    if part == "0.weight":
        halves, axis = ("from_sample.weight", "from_state.weight"), 0
    elif part.startswith("4."):
        halves, axis = (f"gate{part[1:]}", f"up{part[1:]}"), -1
    else:
        return {name: array}
    parts = np.array_split(array, 2, axis)
    return {f"{block}.{half}": part for half, part in zip(halves, parts, strict=True)}


def _stack_layers(arrays: Tensors) -> Tensors:
    layers: dict[str, dict[int, np.ndarray]] = {}
    rest = {}
    for name, array in arrays.items():
        if match := re.fullmatch(r"backbone\.layers\.(\d+)\.(.+)", name):
            layers.setdefault(f"backbone.layers.{match[2]}", {})[int(match[1])] = array
        else:
            rest[name] = array
    return rest | {name: np.stack([a[i] for i in sorted(a)]) for name, a in layers.items()}


def _pick(settings: Mapping[str, Any], **ours_from_theirs: str) -> dict[str, Any]:
    return {
        ours: settings[theirs] for ours, theirs in ours_from_theirs.items() if theirs in settings
    }


def _autoencoder_config(
    arrays: Tensors, prefix: str, settings: dict[str, Any]
) -> AutoencoderConfig:
    """The sizes come from the tensors, since a CALM checkpoint has no config for them."""
    vocab_size, width = arrays[f"{prefix}embedding.weight"].shape
    gates = [name for name in arrays if name.startswith(prefix) and "mlp.gate" in name]
    sizes = {
        "vocab_size": vocab_size,
        "width": width,
        "block_size": len(arrays[f"{prefix}encoder.squeeze.weight"]) // width,
        "latent_size": len(arrays[f"{prefix}decoder.from_latent.weight"]),
        "feed_forward": arrays[gates[0]].shape[1] if gates else width,
        "encoder_layers": sum(name.startswith(f"{prefix}encoder.") for name in gates),
        "decoder_layers": sum(name.startswith(f"{prefix}decoder.") for name in gates),
    }
    recipe = _pick(
        settings,
        token_dropout="ae_dropout",
        latent_dropout="ae_dropout",
        kl_weight="kl_weight",
        kl_floor="kl_clamp",
        norm_eps="rms_norm_eps",
    )
    return from_dict(AutoencoderConfig, sizes | recipe)


def _calm_config(
    settings: dict[str, Any], arrays: Tensors, autoencoder: AutoencoderConfig
) -> CalmConfig:
    backbone = _pick(
        settings,
        layers="num_hidden_layers",
        width="hidden_size",
        feed_forward="intermediate_size",
        kv_heads="num_key_value_heads",
        max_positions="max_position_embeddings",
        rope_theta="rope_theta",
        norm_eps="rms_norm_eps",
    )
    head = _pick(
        settings,
        blocks="num_mlp_layers",
        noise_size="noise_size",
        samples="num_samples",
        alpha="beta",
    )
    config = {
        "vocab_size": len(arrays["embedding.weight"]),
        "block_size": autoencoder.block_size,
        "latent_size": autoencoder.latent_size,
        "packing": "paper",
        # No tensor's shape would expose a wrong number of heads, so it has no default.
        "backbone": backbone | {"heads": settings["num_attention_heads"]},
        "head": head | {"kind": "energy"},
    }
    return from_dict(CalmConfig, config)
