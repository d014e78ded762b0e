"""The tensors of a Hugging Face style folder: safetensors or PyTorch files, whole or sharded."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from calm_jax.errors import InputError
from calm_jax.io.torch_pickle import read_torch_file
from calm_jax.paths import Path, is_file
from calm_jax.storage import read_json

_DTYPES: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": jnp.bfloat16}


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(path.read_bytes())
        return {
            name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
            for name, tensor in tensors
        }
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"Cannot read {path}: {error}") from None


_READERS: dict[str, Callable[[Path], dict[str, np.ndarray]]] = {
    "model.safetensors": _read_safetensors,
    "pytorch_model.bin": read_torch_file,
}


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    for name, read in _READERS.items():
        if is_file(folder / name):
            return read(folder / name)
        if is_file(index := folder / f"{name}.index.json"):
            tensors = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if Path(shard).name != shard or not is_file(folder / shard):
                    raise InputError(f"{index} names the shard {shard}, which is not in {folder}.")
                tensors.update(read(folder / shard))
            return tensors
    raise InputError(f"{folder} has no weights: looked for {' and '.join(_READERS)}.")
