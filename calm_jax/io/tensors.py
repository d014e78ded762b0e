"""The tensors of a Hugging Face style folder: safetensors or PyTorch files, whole or sharded."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from calm_jax.errors import InputError
from calm_jax.io.torch_pickle import read_torch_file
from calm_jax.storage import read_json


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


_READERS: dict[str, Callable[[Path], dict[str, np.ndarray]]] = {
    "model.safetensors": _read_safetensors,
    "pytorch_model.bin": read_torch_file,
}


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    for name, read in _READERS.items():
        if (folder / name).is_file():
            return read(folder / name)
        if (index := folder / f"{name}.index.json").is_file():
            tensors = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if Path(shard).name != shard or not (folder / shard).is_file():
                    raise InputError(f"{index} names the shard {shard}, which is not in {folder}.")
                tensors.update(read(folder / shard))
            return tensors
    raise InputError(f"{folder} has no weights: looked for {' and '.join(_READERS)}.")
