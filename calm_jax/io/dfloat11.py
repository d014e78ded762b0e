"""DFloat11's checkpoints: modules whose matrices are replaced by the tensors of one stream."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from calm_jax._util.paths import Path
from calm_jax._util.progress import progress
from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError
from calm_jax.io.stored import Tensor
from calm_jax.weights.dfloat11 import BLOCK_CHUNKS, CHUNK_BYTES, Stream

KEY = "dfloat11_config"

_VERSION = "0.5.0"  # of DFloat11's package, whose layout this is
_LAYER = re.compile(r"(model\.layers\.\d+)\.(.*)")


def encode(
    tensors: Mapping[str, np.ndarray], chosen: Sequence[str]
) -> tuple[JsonObject, dict[str, np.ndarray]]:
    """The settings under `KEY`, and `tensors` with the `chosen` weights of [outputs, inputs] coded.

    The matrices of a Llama layer share a stream, as in the published checkpoints.
    """
    groups: dict[str, list[str]] = {}
    for name in chosen:
        module = name.removesuffix(".weight")
        in_layer = _LAYER.fullmatch(module)
        if in_layer:
            groups.setdefault(in_layer[1], []).append(in_layer[2])
        else:
            groups[module] = []
    tensors = dict(tensors)
    with progress("Encoding", len(groups)) as advance:
        for module, members in groups.items():
            stream = Stream.encode([tensors.pop(name) for name in _weights(module, members)])
            tensors |= {f"{module}.{key}": array for key, array in stream._asdict().items()}
            advance(1)
    return {
        "version": _VERSION,
        "threads_per_block": [BLOCK_CHUNKS],
        "bytes_per_thread": CHUNK_BYTES,
        "pattern_dict": {re.escape(module): members for module, members in groups.items()},
    }, tensors


def decode(
    tensors: Mapping[str, np.ndarray],
    settings: Json,
    shapes: Mapping[str, tuple[int, ...]],
    folder: Path,
) -> dict[str, Tensor]:
    """`tensors` with each stream as its `Huffman` matrices, whose `shapes` the file lacks."""
    try:
        block_chunks, chunk_bytes = settings["threads_per_block"][0], settings["bytes_per_thread"]
        patterns = {re.compile(p): list(members) for p, members in settings["pattern_dict"].items()}
    except (KeyError, IndexError, TypeError, AttributeError, re.error) as error:
        raise InputError(f"Cannot read the {KEY} of {folder}: {error!r}") from None
    if chunk_bytes != CHUNK_BYTES or not isinstance(block_chunks, int) or block_chunks < 1:
        raise InputError(
            f"{folder} has bytes_per_thread = {chunk_bytes} and threads_per_block = "
            f"{block_chunks}. DFloat11's kernel takes {CHUNK_BYTES}, and a positive number."
        )
    rest = dict(tensors)
    decoded: dict[str, Tensor] = {}
    modules = [name.rpartition(".")[0] for name in tensors if name.endswith(".encoded_exponent")]
    for module in modules:
        members = next((its for p, its in patterns.items() if p.fullmatch(module)), [])
        names = _weights(module, members)
        try:
            stream = Stream(*(rest.pop(f"{module}.{key}") for key in Stream._fields))
            matrices = stream.split([shapes[name] for name in names], block_chunks)
        except (KeyError, InputError) as error:
            cause = f"{error} is missing, or has no place" if type(error) is KeyError else error
            raise InputError(
                f"{module} in {folder} is damaged: {cause}. Download or compress the model again."
            ) from None
        decoded |= zip(names, matrices, strict=True)
    return {**rest, **decoded}


def _weights(module: str, members: Sequence[str]) -> list[str]:
    return [f"{module}.{member}.weight" for member in members] or [f"{module}.weight"]
