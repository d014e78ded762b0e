"""Moves arrays between our names and layout and PyTorch's, by one table for both directions."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from calm_jax.errors import InputError
from calm_jax.io.stored import Tensor, hollow_arrays, in_layer, plain
from calm_jax.weights import Packed

# Patterns in our names → theirs, applied in order. A `|` and an axis and a half of it, as in
# "weight|0 1", say that ours is that part of a tensor which is twice as long.
Renames = Mapping[str, str | Callable[[re.Match[str]], str]]

LLAMA: Renames = {
    r"^(.*)\.layers\.": r"\1.layers.{}.",
    r"attention_norm": "input_layernorm",
    r"mlp_norm": "post_attention_layernorm",
    r"attention\.(q|k)\w+_norm": r"self_attn.\1_norm",
    r"attention\.(q|k|v|o)\w+": r"self_attn.\1_proj",
    r"\.(gate|up|down)\.weight$": r".\1_proj.weight",
    r"\.mlp\.(gate|up|down)\.bias$": r".mlp.\1_proj.bias",
    r"\.scale$": ".weight",
}


class _Place(NamedTuple):
    name: str  # with {} for the layer, if ours is a stack of them
    half: tuple[int, ...]
    transposed: bool


def _place(ours: str, renames: Renames) -> _Place:
    name = ours
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    name, _, half = name.partition("|")
    return _Place(name, tuple(map(int, half.split())), is_linear(ours))


def is_linear(ours: str) -> bool:
    """Whether this is a matrix of [inputs, outputs], which PyTorch holds transposed."""
    return ours.endswith(".weight") and not ours.endswith(("embedding.weight", "output.weight"))


def torch_name(ours: str, renames: Renames) -> str:
    """For an array that is named with its layer."""
    return _place(ours, renames).name.replace("{}.", "")


def torch_shapes(
    shapes: Mapping[str, jax.ShapeDtypeStruct], renames: Renames
) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in to_torch(hollow_arrays(shapes), renames).items()}


def from_torch(
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, jax.ShapeDtypeStruct],
    renames: Renames,
    spare: str = "",
) -> dict[str, Tensor]:
    """An array for each of our `shapes`. Only tensors that match `spare` may be left over."""
    unused = set(tensors)
    arrays: dict[str, Tensor] = {}

    def take(name: str, place: _Place) -> Tensor:
        if name not in tensors:
            raise InputError(f"The config implies the tensor {name}, which the weights lack.")
        tensor = tensors[name]
        if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "iu":
            raise InputError(f"{name} holds integers, and the config names no quantization.")
        unused.discard(name)
        array = tensor.T if place.transposed else tensor
        return (
            np.array_split(plain(array), 2, place.half[0])[place.half[1]] if place.half else array
        )

    for ours, like in shapes.items():
        place = _place(ours, renames)
        stacked = "{}" in place.name
        names = [place.name.format(i) for i in range(like.shape[0] if stacked else 1)]
        parts = [take(name, place) for name in names]
        for name, part in zip(names, parts, strict=True):
            if part.shape != like.shape[stacked:]:
                raise InputError(
                    f"{name} has the shape {tensors[name].shape}, which does not fit the config."
                )
        if stacked and any(isinstance(part, Packed) for part in parts):
            arrays |= {in_layer(ours, index): part for index, part in enumerate(parts)}
        else:
            arrays[ours] = np.stack([plain(part) for part in parts]) if stacked else parts[0]
    for name in sorted(unused):
        if not name.endswith("rotary_emb.inv_freq") and not re.fullmatch(spare, name):
            raise InputError(
                f"The weights have the tensor {name}, which the config does not imply."
            )
    return arrays


def to_torch(arrays: Mapping[str, Tensor], renames: Renames) -> dict[str, np.ndarray]:
    """The inverse of `from_torch`."""
    tensors: dict[str, np.ndarray] = {}
    places = {ours: _place(ours, renames) for ours in arrays}
    for ours, place in sorted(places.items(), key=lambda item: item[1]):  # first halves first
        whole = plain(arrays[ours])
        flip = np.transpose if place.transposed else np.asarray
        for layer, array in enumerate(whole if "{}" in place.name else [whole]):
            name = place.name.format(layer)
            if name in tensors:
                array = np.concatenate([flip(tensors[name]), array], place.half[0])
            tensors[name] = flip(array)
    return tensors
