"""What a model's cache will occupy, from its config alone."""

import math
import os

import jax.numpy as jnp

from calm_jax._store.storage import read_json
from calm_jax._util.config import from_dict
from calm_jax._util.paths import as_path, is_file
from calm_jax.cache import EXACT, CacheFormat
from calm_jax.cache.size import CacheShape, Prompt, parse_bytes, room_for
from calm_jax.errors import InputError
from calm_jax.io import llama
from calm_jax.io.load import model_folder, read_stored
from calm_jax.layers.config import BackboneConfig
from calm_jax.models import AutoencoderConfig
from calm_jax.plan.result import Plan
from calm_jax.settings.training import CacheUse
from calm_jax.text import hub


def stored_backbone(name: str) -> tuple[BackboneConfig, int]:
    """A model's backbone and block size. Of a name on Hugging Face, only the config is fetched."""
    path = as_path(name)
    if not path.exists() and hub.is_name(path):
        path = hub.download(name, [llama.CONFIG_NAME])
    file = model_folder(path) / llama.CONFIG_NAME
    if is_file(file):
        settings = read_json(file)
        if "num_attention_heads" in settings and llama.architecture(settings) != "Autoencoder":
            backbone = from_dict(BackboneConfig, llama.read_backbone(settings, path))
            return backbone, settings.get("patch_size", 1)
    config = read_stored(path).config
    if isinstance(config, AutoencoderConfig):
        raise InputError(f"{name} is an autoencoder, which has no cache.")
    return config.backbone, config.block_size


def plan_cache(backbone: BackboneConfig, block_size: int, use: CacheUse) -> Plan:
    """For sequences that decode together and share a prompt."""
    context = backbone.max_positions * block_size
    length = use.length or context
    if not use.prompt_length < length <= context:
        raise InputError(
            f"`length` {length} counts the prompt and the new tokens, so it must be more than "
            f"`prompt_length` ({use.prompt_length}) and at most the model's context ({context})."
        )
    prompt = math.ceil(use.prompt_length / block_size)
    new = math.ceil((length - use.prompt_length) / block_size)

    def nbytes(kv: CacheFormat, attempts: int) -> int:
        heads = backbone.num_kv_heads, backbone.channels
        shape = CacheShape.of(kv, backbone.layers, heads, jnp.dtype(use.dtype))
        return shape.nbytes(room_for([Prompt(prompt, attempts)], new - 1, attempts, shape.ring))

    kv = CacheFormat.parse(use.kv)
    first = nbytes(kv, 1)
    each = nbytes(kv, 2) - first
    budget = None if use.kv_budget is None else parse_bytes(use.kv_budget)
    return Plan(
        kv=os.fspath(use.kv),
        cache_bytes=nbytes(kv, use.batch_size),
        exact_cache_bytes=nbytes(EXACT, use.batch_size),
        bytes_per_attempt=each,
        batch_size=use.batch_size,
        length=length,
        prompt_length=use.prompt_length,
        dtype=use.dtype,
        kv_budget=budget,
        attempts_that_fit=None if budget is None else max((budget - first) // each + 1, 0),
    )
