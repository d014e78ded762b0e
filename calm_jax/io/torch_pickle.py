"""Reads `torch.save` files with NumPy. The pickle can build tensors and dictionaries only."""

import collections
import pickle
import zipfile

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from calm_jax._util.paths import Path
from calm_jax.errors import InputError

_STORAGES: dict[str, DTypeLike] = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "BoolStorage": np.bool_,
}


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> np.ndarray:
    # Unlike `as_strided`, this constructor refuses a view that reaches outside its buffer.
    size = storage.itemsize
    raw = storage.view(np.uint8)
    return np.ndarray(shape, storage.dtype, raw, offset * size, [step * size for step in strides])


class _Unpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        super().__init__(archive.open(name))
        self._archive, self._root = archive, name.removesuffix("data.pkl")
        self._storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and name in _STORAGES:
            return name
        # Fresh functions, since a pickle can set attributes on whatever it is handed.
        allowed = {
            "collections.OrderedDict": lambda *items: collections.OrderedDict(*items),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: _tensor(*arguments),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" == "torch._utils._rebuild_tensor_v3":
            raise pickle.UnpicklingError("it holds FP8 or another type that is not supported")
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is not a tensor")
        return allowed[f"{module}.{name}"]

    def persistent_load(self, pid: tuple[str, ...]) -> np.ndarray:
        _, storage, key, *_ = pid
        if key not in self._storages:  # tied tensors share one
            content = self._archive.read(f"{self._root}data/{key}")
            self._storages[key] = np.frombuffer(content, _STORAGES[storage])
        return self._storages[key]


def read_torch_file(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            [name] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            tensors = dict(_Unpickler(archive, name).load())
        if not all(isinstance(k, str) and isinstance(v, np.ndarray) for k, v in tensors.items()):
            raise ValueError("it holds something other than named tensors")
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"Cannot read {path} as PyTorch weights: {error}") from None
    return tensors
