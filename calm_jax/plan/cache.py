"""What a model's cache will occupy, from its config alone."""

from typing import Any

import jax.numpy as jnp

from calm_jax._store.storage import read_json
from calm_jax._util.config import from_dict
from calm_jax._util.paths import as_path, is_file
from calm_jax.cache import EXACT, CacheFormat
from calm_jax.cache.size import CacheShape, Prompt, room_for
from calm_jax.errors import InputError
from calm_jax.io import llama
from calm_jax.io.load import model_folder, read_stored
from calm_jax.layers.config import BackboneConfig
from calm_jax.text import hub


def stored_backbone(name: str) -> tuple[BackboneConfig, int]:
    """A model's backbone and block size. Of a name on Hugging Face, only the config is fetched."""
    if not (path := as_path(name)).exists() and hub.is_name(path):
        path = hub.download(name, [llama.CONFIG_NAME])
    if is_file(file := model_folder(path) / llama.CONFIG_NAME):
        settings = read_json(file)
        if "num_attention_heads" in settings and llama.architecture(settings) != "Autoencoder":
            backbone = from_dict(BackboneConfig, llama.read_backbone(settings, path))
            return backbone, settings.get("patch_size", 1)
    if (config := read_stored(path).config).family == "autoencoder":
        raise InputError(f"{name} is an autoencoder, which has no cache.")
    return config.backbone, config.block_size


def plan_cache(
    backbone: BackboneConfig,
    block_size: int,
    *,
    kv: CacheFormat,
    dtype: str,
    attempts: int,
    length: int,
    prompt_length: int,
    budget: int | None,
) -> dict[str, Any]:
    """For sequences of `length` tokens that decode together and share `prompt_length` of them."""
    if not prompt_length < length <= (context := backbone.max_positions * block_size):
        raise InputError(
            f"`length` {length} counts the prompt and the new tokens, so it must be more than "
            f"`prompt_length` ({prompt_length}) and at most the model's context ({context})."
        )
    prompt, new = (-(-n // block_size) for n in (prompt_length, length - prompt_length))

    def nbytes(kv: CacheFormat, attempts: int) -> int:
        heads = backbone.num_kv_heads, backbone.channels
        shape = CacheShape.of(kv, backbone.layers, heads, jnp.dtype(dtype))
        return shape.nbytes(room_for([Prompt(prompt, attempts)], new - 1, attempts, shape.ring))

    first, each = nbytes(kv, 1), nbytes(kv, 2) - nbytes(kv, 1)
    result = {
        "cache_bytes": nbytes(kv, attempts),
        "exact_cache_bytes": nbytes(EXACT, attempts),
        "bytes_per_attempt": each,
        "batch_size": attempts,
        "length": length,
        "prompt_length": prompt_length,
        "dtype": dtype,
    }
    if budget is None:
        return result
    return result | {"kv_budget": budget, "attempts_that_fit": max((budget - first) // each + 1, 0)}
