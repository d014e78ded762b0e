"""Compresses a stored model into a folder."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from calm_jax._util.paths import as_path, several
from calm_jax._util.progress import progress
from calm_jax.compress.calibration import Calibrated, calibrate
from calm_jax.compress.methods import METHODS
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest
from calm_jax.compress.summary import Compression, summarize
from calm_jax.compress.text import read_windows
from calm_jax.core.trees import name_of
from calm_jax.core.types import exact_products
from calm_jax.errors import InputError
from calm_jax.io import compressed
from calm_jax.io.export import new_folder
from calm_jax.io.load import locate, model_folder, read_stored
from calm_jax.io.naming import is_linear
from calm_jax.io.stored import Stored, plain
from calm_jax.settings.base import called_with
from calm_jax.settings.compression import Compressing
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.weights import Dense, Lossless, Packed, dfloat11
from calm_jax.weights.packed import bfloat16_bits, require_size


@called_with(Compressing)
def compress_model(settings: Compressing) -> Compression:
    """Writes a smaller model, whose weights stay compressed while it runs, as `calm compress` does.

    Returns:
        Its `bytes` and `original_bytes`, and the sizes and errors of its `layers`.

    Example:
        ```python
        calm_jax.compress_model("runs/calm", "runs/small", method="awq", calibration="data/mine")
        ```
    """
    _check(settings)
    source, folder = locate(settings.model), as_path(settings.out)
    original, tokenizer = read_stored(source), Tokenizer.open(model_folder(source))
    original_bytes = {name: array.nbytes for name, array in original.unstacked().items()}
    arrays = {n: plain(x, settings.dtype) for n, x in original.expanded().unstacked().items()}
    stored = original._replace(arrays=arrays)
    del original  # which may be a second copy of the weights
    names, dense = _choose(stored, arrays, settings)
    windows = _calibration_windows(stored, tokenizer, settings)

    with new_folder(folder, "compression", source), exact_products("float32"):
        calibrated: dict[str, Calibrated] = {}
        if settings.method == "dfloat11":
            narrow = {name: bfloat16_bits(arrays[name]).view(jnp.bfloat16) for name in names}
            compressed.write_dfloat11(stored.replacing(narrow), names, tokenizer, folder)
        else:
            packed, calibrated = _encode(stored, names, windows, settings)
            for name in names:
                if packed[name].nbytes >= arrays[name].nbytes:
                    dense[name] = "coding would not make it smaller"
                    del packed[name]
            compressed.write(stored.replacing(packed), tokenizer, folder)
        return summarize(
            folder,
            arrays,
            method=settings.method,
            calibration_tokens=None if windows is None else windows.size,
            original_bytes=original_bytes,
            dense=dense,
            calibrated=calibrated,
        )


def _check(settings: Compressing) -> None:
    method = settings.method
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    sizes = settings.bits, settings.group_size, settings.embedding_bits
    if METHODS[method].keeps_every_bit and any(size is not None for size in sizes):
        raise InputError(
            f"{method} keeps every bit. `bits`, `embedding_bits` and `group_size` go with rtn, "
            "gptq and awq."
        )
    has_text = bool(several(settings.calibration))
    if METHODS[method].calibrated and not has_text:
        raise InputError(f"{method} needs `calibration`: text like what the model will read.")
    if has_text and not METHODS[method].calibrated:
        raise InputError(f"{method} reads no text. `calibration` goes with gptq and awq.")
    _formats(settings)  # which checks the sizes


def _formats(settings: Compressing) -> tuple[LowBitFormat, LowBitFormat]:
    """Of the linear maps, and of the embeddings."""

    def with_groups(bits: int, at_8_bits: int) -> LowBitFormat:
        default = at_8_bits if bits == 8 else 64
        return LowBitFormat(bits, default if settings.group_size is None else settings.group_size)

    bits = 4 if settings.bits is None else settings.bits
    embedding_bits = 8 if settings.embedding_bits is None else settings.embedding_bits
    return with_groups(bits, at_8_bits=128), with_groups(embedding_bits, at_8_bits=1024)


def _calibration_windows(
    stored: Stored, tokenizer: Tokenizer, settings: Compressing
) -> np.ndarray | None:
    if not METHODS[settings.method].calibrated:
        return None
    autoencoder = stored.autoencoder or stored.config
    if autoencoder.kind != autoencoder.family or stored.has_plug_in_backbone:
        raise InputError("Calibration walks through the built-in layers alone. Use `method=rtn`.")
    config = stored.config.trained_on(stored.window)
    return read_windows(settings, settings.window, config, tokenizer)


def _choose(
    stored: Stored, arrays: Mapping[str, np.ndarray], settings: Compressing
) -> tuple[list[str], dict[str, str]]:
    """The matrices to compress, and why each of the others stays dense."""
    nodes = jax.tree.leaves_with_path(stored.model("float32"), lambda n: isinstance(n, Dense))
    weights = {name_of(path) for path, node in nodes if isinstance(node, Dense)}
    matrices = [name for name, array in arrays.items() if array.ndim > 1]
    dense = {name: "it is no layer's Weight" for name in matrices if name not in weights}
    for pattern in several(settings.keep):
        kept = fnmatch.filter(matrices, pattern) + fnmatch.filter(matrices, f"{pattern}.*")
        if not kept:
            raise InputError(f"`keep` {pattern} matches no matrix. One is called {matrices[-1]}.")
        dense |= dict.fromkeys(kept, "`keep` names it")
    for name in [name for name in matrices if name not in dense]:
        matrix = arrays[name]
        require_size(matrix.size)
        if METHODS[settings.method].keeps_every_bit:
            bfloat16_bits(matrix)  # refuses before anything is written
        elif not np.isfinite(matrix).all():
            raise InputError(f"{name} has Inf or NaN. Use `method` lossless, or `keep` {name}.")
        if settings.method == "dfloat11" and not dfloat11.can_hold(matrix):
            dense[name] = "DFloat11 has no code for Inf, NaN or sizes over 1e34"
    return [name for name in matrices if name not in dense], dense


def _encode(
    stored: Stored, names: Sequence[str], windows: np.ndarray | None, settings: Compressing
) -> tuple[dict[str, Packed], dict[str, Calibrated]]:
    """Each named matrix's code, and what calibration measured of those that it reached."""
    method = METHODS[settings.method]
    linear, table = _formats(settings)

    def encode(matrix: np.ndarray, format: LowBitFormat) -> Packed:
        if method.keeps_every_bit:
            return Lossless.encode(matrix)
        return round_to_nearest(matrix, format)

    def without_text(names: Sequence[str]) -> dict[str, Packed]:
        packed = {}
        with progress("Encoding", len(names)) as advance:
            for name in names:
                array = plain(stored.arrays[name])
                packed[name] = (
                    encode(array, linear) if is_linear(name) else encode(array.T, table).T
                )
                advance(1)
        return packed

    if method.calibrated is None or windows is None:
        return without_text(names), {}
    packed = without_text([name for name in names if not is_linear(name)])
    calibrated = calibrate(
        stored.replacing(packed),
        set(filter(is_linear, names)),
        functools.partial(method.calibrated, format=linear),
        windows,
        batch_size=settings.batch_size,
        seed=settings.seed,
    )
    packed |= {name: result.weight for name, result in calibrated.items()}
    unreached = [name for name in names if name not in packed]
    packed |= {name: encode(plain(stored.arrays[name]), linear) for name in unreached}
    return packed, calibrated
