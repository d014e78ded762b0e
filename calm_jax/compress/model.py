"""Compresses a stored model into a folder."""

import fnmatch
import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.progress import progress
from calm_jax._util.results import LooseResult
from calm_jax.compress.calibration import Calibrated, calibrate
from calm_jax.compress.methods import METHODS
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest
from calm_jax.compress.summary import summarize
from calm_jax.compress.text import Calibration
from calm_jax.core.trees import name_of
from calm_jax.core.types import exact_products
from calm_jax.errors import InputError
from calm_jax.io import compressed
from calm_jax.io.export import new_folder
from calm_jax.io.load import locate, model_folder, read_stored
from calm_jax.io.naming import is_linear
from calm_jax.io.stored import Stored
from calm_jax.text.readers import Reader
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.weights import Dense, Lossless, Packed, dfloat11
from calm_jax.weights.packed import bfloat16_bits, require_size


def compress_model(
    model: PathLike,
    out: PathLike,
    *,
    method: str,
    bits: int | None = None,
    group_size: int | None = None,
    embedding_bits: int | None = None,
    calibration: PathLike | Sequence[PathLike] = (),
    windows: int = 32,
    window: int = 512,
    batch_size: int = 4,
    keep: str | Sequence[str] = (),
    dtype: DTypeLike | None = None,
    seed: int = 0,
    **reading: Any,
) -> LooseResult:
    """Writes a smaller model, whose weights stay compressed while it runs, as `calm compress` does.

    Args:
        model: Anything that `load` takes.
        out: A new or empty folder.
        method: "lossless" or "dfloat11", which keep every bit; or "rtn", "gptq" or "awq".
        bits: 2, 3, 4 (the default) or 8, for rtn, gptq and awq.
        group_size: How many inputs share a scale: a multiple of 32. By default 64, and at 8 bits
            128, or 1,024 for the embeddings.
        embedding_bits: For the embeddings, which are rounded to nearest. By default 8.
        calibration: For gptq and awq, text like what the model will read, or a prepared folder.
        windows: Of that text.
        window: The most tokens in each.
        batch_size: Windows at a time.
        keep: Patterns, such as `head.*`, of the matrices to leave dense.
        dtype: To round the model to first. Lossless coding refuses any but bfloat16 weights.
        seed: Chooses the windows.
        **reading: How the text is read, as for `prepare`.

    Returns:
        Its `bytes` and `original_bytes`, and the sizes and errors of its `layers`.

    Example:
        ```python
        calm_jax.compress_model("runs/calm", "runs/small", method="awq", calibration="data/mine")
        ```
    """
    reader, inputs = Reader(**reading), [os.fspath(name) for name in several(calibration)]
    sizes = {"windows": windows, "window": window, "batch_size": batch_size, "seed": seed}
    text = Calibration(inputs=inputs, reader=reader, **sizes) if inputs else None
    _check_options(method, (bits, group_size, embedding_bits), text)
    linear = _format(4 if bits is None else bits, group_size, at_8_bits=128)
    table = _format(8 if embedding_bits is None else embedding_bits, group_size, at_8_bits=1024)
    source, folder = locate(model), as_path(out)
    stored, tokenizer = read_stored(source), Tokenizer.open(model_folder(source))
    if text:
        _require_built_in(stored)
    original_bytes = {name: array.nbytes for name, array in stored.unstacked().items()}
    arrays = {n: np.asarray(array, dtype) for n, array in stored.expanded().unstacked().items()}
    stored = stored._replace(arrays=arrays)
    names, dense = _choose(stored, method, several(keep))
    rows: Any = text and text.read(stored.config, stored.window, tokenizer, str(model))
    with new_folder(folder, "compression", source), exact_products("float32"):
        calibrated: dict[str, Calibrated] = {}
        if method == "dfloat11":
            narrow = {name: bfloat16_bits(arrays[name]).view(jnp.bfloat16) for name in names}
            compressed.write_dfloat11(
                stored._replace(arrays=arrays | narrow), names, tokenizer, folder
            )
        else:
            tables = [name for name in names if not is_linear(name)]
            packed = _encode(arrays, tables if text else names, method, linear, table)
            if quantize := METHODS[method].calibrated:
                calibrated = calibrate(
                    stored._replace(arrays=arrays | packed),
                    set(names) - set(tables),
                    functools.partial(quantize, format=linear),
                    rows,
                    batch_size=batch_size,
                    seed=seed,
                )
                packed |= {name: result.weight for name, result in calibrated.items()}
                unreached = [name for name in names if name not in packed]
                packed |= {name: round_to_nearest(arrays[name], linear) for name in unreached}
            for name in names:
                if packed[name].nbytes >= arrays[name].nbytes:
                    dense[name] = "coding would not make it smaller"
                    del packed[name]
            compressed.write(stored._replace(arrays=arrays | packed), tokenizer, folder)
        summary = summarize(folder, arrays, original_bytes, dense, calibrated)
    tokens = {"calibration_tokens": rows.size} if text else {}
    reader.report_skipped()
    return LooseResult({"path": str(folder), "method": method, **tokens, **summary})


def _require_built_in(stored: Stored) -> None:
    autoencoder, backbone = (
        stored.autoencoder or stored.config,
        getattr(stored.config, "backbone", None),
    )
    if autoencoder.kind != autoencoder.family or (backbone and backbone.kind):
        raise InputError("Calibration walks through the built-in layers alone. Use `method=rtn`.")


def _format(bits: int, group_size: int | None, at_8_bits: int) -> LowBitFormat:
    default = at_8_bits if bits == 8 else 64
    return LowBitFormat(bits, default if group_size is None else group_size)


def _check_options(method: str, sizes: Sequence[int | None], calibration: Any) -> None:
    if method not in METHODS:
        raise InputError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    if METHODS[method].keeps_every_bit and any(size is not None for size in sizes):
        raise InputError(
            f"{method} keeps every bit. `bits`, `embedding_bits` and `group_size` go with rtn, "
            "gptq and awq."
        )
    if METHODS[method].calibrated and not calibration:
        raise InputError(f"{method} needs `calibration`: text like what the model will read.")
    if calibration and not METHODS[method].calibrated:
        raise InputError(f"{method} reads no text. `calibration` goes with gptq and awq.")


def _choose(stored: Stored, method: str, keep: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The matrices to compress, and why each of the others stays dense."""
    nodes = jax.tree.leaves_with_path(stored.model("float32"), lambda n: isinstance(n, Dense))
    weights = {name_of(path) for path, node in nodes if isinstance(node, Dense)}
    matrices = [name for name, array in stored.arrays.items() if array.ndim > 1]
    dense = {name: "it is no layer's Weight" for name in matrices if name not in weights}
    for pattern in keep:
        if not (
            kept := fnmatch.filter(matrices, pattern) + fnmatch.filter(matrices, f"{pattern}.*")
        ):
            raise InputError(f"`keep` {pattern} matches no matrix. One is called {matrices[-1]}.")
        dense |= dict.fromkeys(kept, "`keep` names it")
    for name in [name for name in matrices if name not in dense]:
        matrix = stored.arrays[name]
        require_size(matrix.size)
        if METHODS[method].keeps_every_bit:
            bfloat16_bits(matrix)  # refuses before anything is written
        elif not np.isfinite(matrix).all():
            raise InputError(f"{name} has Inf or NaN. Use `method` lossless, or `keep` {name}.")
        if method == "dfloat11" and not dfloat11.can_hold(matrix):
            dense[name] = "DFloat11 has no code for Inf, NaN or sizes over 1e34"
    return [name for name in matrices if name not in dense], dense


def _encode(
    arrays: dict[str, Any],
    names: Sequence[str],
    method: str,
    linear: LowBitFormat,
    table: LowBitFormat,
) -> dict[str, Packed]:
    """Without calibration."""

    def encode(matrix: np.ndarray, format: LowBitFormat) -> Packed:
        return (
            Lossless.encode(matrix)
            if METHODS[method].keeps_every_bit
            else round_to_nearest(matrix, format)
        )

    packed = {}
    with progress("Encoding", len(names)) as advance:
        for name in names:
            array = arrays[name]
            packed[name] = encode(array, linear) if is_linear(name) else encode(array.T, table).T
            advance(1)
    return packed
