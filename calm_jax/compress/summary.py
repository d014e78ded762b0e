"""What a compression saved and what it cost, measured on the folder that it wrote."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping

import jax
import numpy as np

from calm_jax._util.paths import Path, file_sizes
from calm_jax._util.progress import progress
from calm_jax._util.results import Result, result
from calm_jax.compress.calibration import Calibrated
from calm_jax.core.types import compute_dtype
from calm_jax.io import compressed
from calm_jax.io.llama import CONFIG_NAME
from calm_jax.weights import LowBit, Packed

_LAYER = re.compile(r"backbone\.layers\.\d+|autoencoder\.\w+|backbone\.norm|\w+")
_WEIGHTS_AT_ONCE = 2**22


@result
class CompressedLayer(Result):
    name: str
    weights: int
    original_bytes: int
    bytes: int
    bits_per_weight: float
    weight_error: float  # relative
    output_error: float | None  # relative, in its products on the calibration text


@result
class DenseVectors(Result):
    count: int
    bytes: int


@result
class Compression(Result):
    """What `compress_model` wrote."""

    path: str
    method: str
    calibration_tokens: int | None = None
    bytes: int  # of the tensors' file, the manifest and any config.json
    original_bytes: int
    resident_bytes: int  # on the device
    weights: int
    bits_per_weight: float
    layers: list[CompressedLayer]
    dense: dict[str, str]  # why each matrix that is not compressed stayed so
    dense_vectors: DenseVectors  # the norms and biases


@dataclasses.dataclass
class _Sums:
    """Over a layer's arrays. The errors and what they are relative to are squared."""

    weights: int = 0
    original_bytes: int = 0
    bytes: int = 0
    change: float = 0
    size: float = 0
    error: float = 0
    output: float = 0

    def describe(self, name: str) -> CompressedLayer:
        return CompressedLayer(
            name=name,
            weights=self.weights,
            original_bytes=self.original_bytes,
            bytes=self.bytes,
            bits_per_weight=8 * self.bytes / self.weights,
            weight_error=math.sqrt(self.change / (self.size or 1)),
            output_error=math.sqrt(max(self.error, 0) / self.output) if self.output else None,
        )


def summarize(
    folder: Path,
    originals: Mapping[str, np.ndarray],
    *,
    method: str,
    calibration_tokens: int | None,
    original_bytes: Mapping[str, int],
    dense: dict[str, str],
    calibrated: Mapping[str, Calibrated],
) -> Compression:
    arrays = compressed.read(folder).unstacked()
    layers = collections.defaultdict[str, _Sums](_Sums)
    with progress("Checking", len(arrays)) as advance:
        for name in sorted(originals, key=_natural_order):
            array, sums = arrays[name], layers[_LAYER.findall(name)[0]]
            sums.weights += array.size
            sums.bytes += array.nbytes
            sums.original_bytes += original_bytes[name]
            if isinstance(array, Packed):
                _compare(name, array, originals[name], sums)
                if name in calibrated:
                    sums.error += calibrated[name].error
                    sums.output += calibrated[name].output
            advance(1)
    files = file_sizes(folder)
    counted = compressed.TENSORS, compressed.MANIFEST.name, CONFIG_NAME
    total = sum(files.get(name, 0) for name in counted)
    weights = sum(array.size for array in arrays.values())
    itemsize = compute_dtype().itemsize
    vectors = [array for array in originals.values() if array.ndim < 2]
    return Compression(
        path=str(folder),
        method=method,
        calibration_tokens=calibration_tokens,
        bytes=total,
        original_bytes=sum(original_bytes.values()),
        resident_bytes=sum(
            a.nbytes if isinstance(a, Packed) else a.size * itemsize for a in arrays.values()
        ),
        weights=weights,
        bits_per_weight=8 * total / weights,
        layers=[sums.describe(name) for name, sums in layers.items()],
        dense=dense,
        dense_vectors=DenseVectors(count=len(vectors), bytes=sum(v.nbytes for v in vectors)),
    )


def _natural_order(name: str) -> list[str]:
    return [word.zfill(9) if word.isdecimal() else word for word in name.split(".")]


def _compare(name: str, weight: Packed, original: np.ndarray, sums: _Sums) -> None:
    """Adds the squared change and the squared size. A lossless code must change no bit."""
    table, rows = (weight, original) if weight.is_table else (weight.T, original.T)
    step = max(_WEIGHTS_AT_ONCE // weight.inputs, 1)
    for first in range(0, len(rows), step):
        expected = rows[first : first + step]
        found = np.asarray(table.take(jax.device_put(first + np.arange(len(expected)))))
        if isinstance(weight, LowBit):
            expected = expected.astype(np.float32)
            sums.change += np.square(found - expected).sum(dtype=np.float64)
            sums.size += np.square(expected).sum(dtype=np.float64)
        elif not np.array_equal(found.view("u2"), expected.astype(found.dtype).view("u2")):
            raise RuntimeError(f"{name} did not come back bit for bit. This is a bug in calm-jax.")
