"""The packed integers of compressed-tensors, which llm-compressor writes, as `LowBit` weights."""

import numpy as np

from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError
from calm_jax.io.packed_integers import low_bit, require, unpack
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS
from calm_jax.weights import LowBit

PACKED = "weight_packed"


def unsupported(settings: JsonObject) -> str | None:
    """The setting that cannot be honoured, if there is one."""
    if settings.get("format") != "pack-quantized":
        return f"format = {settings.get('format')}"
    for key in "kv_cache_scheme", "transform_config":
        if settings.get(key):
            return key
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparsity_config"
    for group in (settings.get("config_groups") or {"": {}}).values():
        weights = group.get("weights") or {}
        if group.get("input_activations") or group.get("output_activations"):
            return "quantized activations"
        if weights.get("type", "int") != "int" or weights.get("num_bits") not in WIDTHS:
            return f"weights of {weights.get('num_bits')} bits and type {weights.get('type')}"
        if weights.get("strategy") not in (None, "group", "channel"):
            return f"strategy = {weights['strategy']}"
    return None


def read(tensors: dict[str, np.ndarray], module: str, _: JsonObject) -> LowBit:
    """Takes the module's tensors out. Its integers and zero points are stored plus 2^(bits − 1)."""
    words, scales, shape = (
        tensors.pop(f"{module}.{key}") for key in (PACKED, "weight_scale", "weight_shape")
    )
    require(words.ndim == scales.ndim == 2 and shape.shape == (2,), "tensors are not matrices")
    require(words.dtype == np.int32, "words are not int32")
    outputs, inputs = map(int, shape)
    # Each group of modules may have its own bits, which the shapes tell.
    bits = next((b for b in WIDTHS if words.shape == (outputs, -(-inputs * b // 32))), None)
    if bits is None:
        raise InputError(f"its {PACKED} does not fit its weight_shape")
    zeros = np.full(scales.T.shape, 2 ** (bits - 1), np.uint8)
    packed_zeros = tensors.pop(f"{module}.weight_zero_point", None)
    if packed_zeros is not None:
        require(packed_zeros.dtype == np.int32, "zero points are not packed")
        zeros = unpack(packed_zeros, bits)[:outputs].T
    groups = tensors.pop(f"{module}.weight_g_idx", None)
    groups = None if groups is None or groups.min() < 0 else groups  # -1 stands for none
    size = inputs // scales.shape[1]
    return low_bit(unpack(words.T, bits)[:inputs], scales.T, zeros, groups, bits, size)
