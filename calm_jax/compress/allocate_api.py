"""`allocate_bits`"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from calm_jax._store.plots import may_plot
from calm_jax._util.paths import PathLike, as_path, is_folder, several
from calm_jax._util.progress import warn
from calm_jax._util.results import LooseResult
from calm_jax.cache import CacheFormat
from calm_jax.compress.allocate import Allocator
from calm_jax.compress.text import Calibration
from calm_jax.core.mesh import as_mesh
from calm_jax.core.types import compute_dtype, exact_products
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.text.readers import Reader

_METHODS = "sensitivity", "fixed", "swapped", "norm"
_DEFAULT_POSITIONS = 512  # of a calibration window


def allocate_bits(
    model: PathLike,
    budget: str | float,
    out: PathLike = "kv.json",
    *,
    method: str = "sensitivity",
    by_head: bool = False,
    calibration: PathLike | Sequence[PathLike] = (),
    windows: int = 8,
    window: int | None = None,
    length: int | None = None,
    layout: Any = "kivi",
    exact_window: int = 32,
    seed: int = 0,
    dtype: str | None = None,
    weight_dtype: str | None = None,
    mesh: str | Mesh | None = None,
    **reading: Any,
) -> LooseResult:
    """Chooses the bits of each layer's keys and values within a budget, as `calm allocate` does.

    Args:
        model: Anything that `load` takes.
        budget: Mean bits (3.5), a format to equal ("k4v2"), or a size for `length` ("64MiB").
        out: A JSON file, which `kv` takes everywhere. A plot goes beside it.
        method: "sensitivity", "fixed", "swapped" or "norm".
        by_head: Whether each KV head gets bits of its own, and not only each layer.
        calibration: Text on which the attention's error is measured.
        windows: Of that text.
        window: The most tokens in each. By default 512 blocks.
        length: The tokens of the sequence to size. By default the context.
        layout: "kivi" or "tokenwise".
        exact_window: The newest positions, which KIVI keeps exact.
        seed: Chooses the windows.
        dtype: As for `load`.
        weight_dtype: `load`'s `param_dtype`.
        mesh: The devices.
        **reading: How the text is read, as for `prepare`.

    Returns:
        The `path`, each layer's `bits`, their mean, `cache_bytes`, and each layer's `errors`.

    Example:
        ```python
        calm_jax.allocate_bits("runs/token", 3.5, "kv.json", calibration="data/mine")
        ```
    """
    path, like = as_path(out), CacheFormat(layout=layout, window=exact_window)
    if method not in _METHODS:
        raise InputError(f"`method` is one of {', '.join(_METHODS)}, not {method!r}.")
    if is_folder(path) or path.suffix.lower() == ".png":
        raise InputError(f"`out` names a JSON file, such as kv.json, and not {out}.")
    if path.exists():
        try:
            CacheFormat.parse(path)
        except InputError:
            raise InputError(f"{out} exists and is no allocation. Choose another `out`.") from None
    with jax.set_mesh(as_mesh(mesh)), exact_products(compute_dtype(dtype)):
        is_packed = weight_dtype == "bfloat16"  # for the CPU kernel
        loaded = load(model, dtype=dtype, param_dtype=weight_dtype, for_decoding=is_packed)
        measured: Any = loaded.model
        if (config := measured.config).family == "autoencoder":
            raise InputError(f"{model} is an autoencoder, which has no cache.")
        rows = None
        if inputs := [str(name) for name in several(calibration)]:
            tokens, reader = window or _DEFAULT_POSITIONS * config.block_size, Reader(**reading)
            text = Calibration(
                inputs=inputs, windows=windows, window=tokens, seed=seed, reader=reader
            )
            rows = text.read(config, loaded.window, loaded.tokenizer, str(model))
        allocator = Allocator(measured, like, length or measured.context, rows, by_head)
        allocation = allocator.allocate(method, str(budget))
    allocation.kv.save(path)
    if is_free := may_plot(plot := path.with_suffix(".png")):
        allocation.plot(plot)
    else:
        warn(f"{plot} is not a plot that calm-jax drew, so it stays, and none is drawn.")
    return LooseResult(
        {
            "path": str(path),
            "plot": str(plot) if is_free else None,
            "method": method,
            "bits": allocation.kv.bits,
            "mean_bits": float(np.mean(allocation.kv.bits)),
            "length": allocator.length,
            "cache_bytes": allocation.nbytes,
            "errors": allocation.errors,
        }
    )
