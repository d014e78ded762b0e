"""The quantized checkpoints of Hugging Face's format, as `LowBit` weights."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from calm_jax._util.paths import Path
from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError
from calm_jax.io import compressed_tensors
from calm_jax.io.packed_integers import low_bit, require, unpack
from calm_jax.io.stored import Tensor
from calm_jax.kernels.packed_matmul.low_bit import WIDTHS
from calm_jax.weights import LowBit

KEY = "quantization_config"

# What each method's settings must be, where they are given. The first is the default.
_SUPPORTED: dict[str, dict[str, tuple[object, ...]]] = {
    "gptq": {
        "bits": tuple(WIDTHS),
        "checkpoint_format": ("gptq", "gptq_v2"),
        "format": ("gptq", "gptq_v2"),
        "pack_dtype": ("int32",),
        "is_marlin_format": (False,),
        "rotation": (),
    },
    "awq": {
        "bits": (4,),
        "version": ("gemm",),
        "format": ("gemm",),
        "checkpoint_format": ("gemm",),
    },
}
_WORD_CONSTANTS = {
    2: [0x55555555],
    3: [0x24924924, 0x92492492, 0x49249249],
    4: [0x11111111],
    8: [0x01010101],
}
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, for each of its 8 outputs


def _setting(settings: JsonObject, key: str) -> Json:
    value = settings.get(key)
    return value.lower() if isinstance(value, str) else value


def require_supported(settings: Json, name: str) -> None:
    method = _setting(settings, "quant_method") if isinstance(settings, dict) else settings
    if not isinstance(settings, dict) or method not in tuple(_METHODS):
        raise InputError(f"{name} is quantized by {method}. These load: {', '.join(_METHODS)}.")
    found = compressed_tensors.unsupported(settings) if method == "compressed-tensors" else None
    for key, allowed in _SUPPORTED.get(method, {}).items():
        value = _setting(settings, key)
        if value not in allowed and (value is not None or key == "bits"):
            found = found or f"{key} = {value}"
    if method == "awq" and _setting(settings, "backend") == "llm-awq":  # which has another layout
        found = "backend = llm-awq"
    if found:
        raise InputError(
            f"{name} is a {method} checkpoint with {found}, which is not supported. "
            "Use another, or run `calm compress` on the model that it came from."
        )


def decode(
    tensors: Mapping[str, np.ndarray], settings: JsonObject, folder: Path
) -> dict[str, Tensor]:
    """`tensors` with each quantized module's as one `weight` of [outputs, inputs]."""
    rest = dict(tensors)
    decoded: dict[str, Tensor] = {}
    packed, read = _METHODS[_setting(settings, "quant_method")]
    for module in [name.rpartition(".")[0] for name in tensors if name.endswith(f".{packed}")]:
        try:
            decoded[f"{module}.weight"] = read(rest, module, settings).T
        except (KeyError, InputError) as error:
            cause = f"{error} is missing" if type(error) is KeyError else error
            raise InputError(f"Cannot read {module} in {folder}: {cause}.") from None
    return {**rest, **decoded}


def _taken(tensors: dict[str, np.ndarray], module: str) -> list[np.ndarray]:
    arrays = [tensors.pop(f"{module}.{key}") for key in ("qweight", "qzeros", "scales")]
    require(all(array.ndim == 2 for array in arrays), "tensors are not matrices")
    require(arrays[0].dtype == arrays[1].dtype == np.int32, "words are not int32")
    return arrays


def _gptq(tensors: dict[str, np.ndarray], module: str, settings: JsonObject) -> LowBit:
    (words, zeros, scales), groups = _taken(tensors, module), tensors.pop(f"{module}.g_idx", None)
    # GPTQModel lets modules differ in their bits, which the shapes then tell.
    bits = settings["bits"] if groups is None else len(words) * 32 // max(groups.size, 1)
    require(bits in WIDTHS, "g_idx does not fit its qweight")
    zeros, size = _zero_points(zeros, bits, settings), settings.get("group_size", 128)
    return low_bit(unpack(words, bits), scales, zeros, groups, bits, size)


def _zero_points(words: np.ndarray, bits: int, settings: JsonObject) -> np.ndarray:
    """GPTQ's first format stores them less one. GPTQModel takes that off whole words.

    A zero point of 0 then borrows from its neighbour. Since version 7 it does so only where no
    field straddles two words.
    """
    if "gptq_v2" in (_setting(settings, "checkpoint_format"), _setting(settings, "format")):
        return unpack(words.T, bits).T
    writer = re.search(r"gptqmodel:(\d+)", str(settings.get("meta")).lower())
    if writer and (bits != 3 or int(writer[1]) < 7):
        constants = np.resize(np.array(_WORD_CONSTANTS[bits], np.uint32), words.shape[1])
        return unpack((words.view(np.uint32) + constants).T, bits).T
    return (unpack(words.T, bits).T + 1) & (2**bits - 1)


def _awq(tensors: dict[str, np.ndarray], module: str, settings: JsonObject) -> LowBit:
    def in_order(words: np.ndarray) -> np.ndarray:
        fields = unpack(words.T, 4).T.reshape(len(words), -1, 8)
        return fields[..., _AWQ_FIELDS].reshape(len(words), -1)

    words, zeros, scales = _taken(tensors, module)
    size = settings.get("group_size", 128)
    return low_bit(in_order(words), scales, in_order(zeros), None, 4, size)


# Each method's tensor of packed weights, and what reads a module that has one.
_METHODS: dict[str, tuple[str, Callable[..., LowBit]]] = {
    "gptq": ("qweight", _gptq),
    "awq": ("qweight", _awq),
    "compressed-tensors": (compressed_tensors.PACKED, compressed_tensors.read),
}
