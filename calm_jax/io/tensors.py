"""The tensors of a Hugging Face style folder: safetensors or PyTorch files, whole or sharded."""

from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax.typing import DTypeLike

from calm_jax._store.storage import read_json
from calm_jax._util.paths import Path, is_file, is_remote
from calm_jax.errors import InputError
from calm_jax.io.torch_pickle import read_torch_file

_DTYPES: dict[str, DTypeLike] = {
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


def _require_known(dtype: str, name: str, path: Path) -> None:
    if dtype not in _DTYPES:
        raise InputError(
            f"{path} holds {name} as {dtype}, which is not supported. Use a checkpoint in "
            "bfloat16, or one of the quantized formats that load."
        )


def serialized(tensors: Mapping[str, np.ndarray], dtype: DTypeLike | None = None) -> bytes:
    """A safetensors file that PyTorch's tools take too."""
    ordered = {name: np.ascontiguousarray(tensor, dtype) for name, tensor in tensors.items()}
    return safetensors.numpy.save(ordered, metadata={"format": "pt"})


def parse_safetensors(content: bytes, path: Path) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.deserialize(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    for name, tensor in tensors:
        _require_known(tensor["dtype"], name, path)
    return {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in tensors
    }


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    if is_remote(path):
        return parse_safetensors(path.read_bytes(), path)
    try:
        with safetensors.safe_open(str(path), "numpy") as file:
            names = file.offset_keys()
            for name in names:
                _require_known(file.get_slice(name).get_dtype(), name, path)
            return {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise InputError(f"Cannot read {path}: {error}") from None


def read_every_file(folder: Path) -> dict[str, np.ndarray]:
    """DFloat11 has a safetensors file for each layer, and no index of them."""
    tensors: dict[str, np.ndarray] = {}
    for path in sorted(folder.glob("*.safetensors")):
        tensors |= _read_safetensors(path)
    return tensors


_READERS: dict[str, Callable[[Path], dict[str, np.ndarray]]] = {
    "model.safetensors": _read_safetensors,
    "pytorch_model.bin": read_torch_file,
}


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    for name, read in _READERS.items():
        if is_file(folder / name):
            return read(folder / name)
        index = folder / f"{name}.index.json"
        if is_file(index):
            tensors = {}
            for shard in sorted(set(read_json(index).get("weight_map", {}).values())):
                if Path(shard).name != shard or not is_file(folder / shard):
                    raise InputError(f"{index} names the shard {shard}, which is not in {folder}.")
                tensors.update(read(folder / shard))
            return tensors
    raise InputError(f"{folder} has no weights: looked for {' and '.join(_READERS)}.")
