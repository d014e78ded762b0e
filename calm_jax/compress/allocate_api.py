"""Chooses the bits of a stored model's cache, and writes them to a file."""

import jax
import numpy as np

from calm_jax._store.plots import may_plot
from calm_jax._util.paths import Path, as_path, is_folder, several
from calm_jax._util.progress import warn
from calm_jax.cache import CacheFormat
from calm_jax.compress.allocate import Allocation, Allocator, plot_allocation
from calm_jax.compress.text import read_windows
from calm_jax.core.mesh import as_mesh
from calm_jax.core.types import compute_dtype, exact_products
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.models import BaseAutoencoder
from calm_jax.settings.base import called_with
from calm_jax.settings.compression import Allocating

_DEFAULT_POSITIONS = 512  # of a calibration window


@called_with(Allocating)
def allocate_bits(settings: Allocating) -> Allocation:
    """Chooses the bits of each layer's keys and values within a budget, as `calm allocate` does.

    Returns:
        The `path`, which `kv` takes everywhere, each layer's `bits`, their mean, `cache_bytes`,
        and each layer's `errors`.

    Example:
        ```python
        calm_jax.allocate_bits("runs/token", 3.5, "kv.json", calibration="data/mine")
        ```
    """
    path = as_path(settings.out)
    like = CacheFormat(layout=settings.layout, window=settings.exact_window)
    _require_replaceable(path)
    with jax.set_mesh(as_mesh(settings.mesh)), exact_products(compute_dtype(settings.dtype)):
        allocator = _allocator(settings, like)
        kv = allocator.allocate(settings.method, str(settings.budget))
        errors = allocator.errors(kv)
        cache_bytes = allocator.nbytes(kv)
    kv.save(path)
    plot = path.with_suffix(".png")
    is_free = may_plot(plot)
    if is_free:
        plot_allocation(plot, kv, errors)
    else:
        warn(f"{plot} is not a plot that calm-jax drew, so it stays, and none is drawn.")
    return Allocation(
        path=str(path),
        plot=str(plot) if is_free else None,
        method=settings.method,
        bits=kv.bits,
        mean_bits=float(np.mean(kv.bits)),
        length=allocator.length,
        cache_bytes=cache_bytes,
        errors=errors,
    )


def _require_replaceable(path: Path) -> None:
    if is_folder(path) or path.suffix.lower() == ".png":
        raise InputError(f"`out` names a JSON file, such as kv.json, and not {path}.")
    if path.exists():
        try:
            CacheFormat.parse(path)
        except InputError:
            raise InputError(f"{path} exists and is no allocation. Choose another `out`.") from None


def _allocator(settings: Allocating, like: CacheFormat) -> Allocator:
    loaded = load(
        settings.model,
        dtype=settings.dtype,
        param_dtype=settings.weight_dtype,
        for_decoding=settings.weight_dtype == "bfloat16",  # which packs them for the CPU kernel
    )
    model = loaded.model
    if isinstance(model, BaseAutoencoder):
        raise InputError(f"{settings.model} is an autoencoder, which has no cache.")
    windows = None
    if several(settings.calibration):
        window = settings.window or _DEFAULT_POSITIONS * model.block_size
        config = model.config.trained_on(loaded.window)
        windows = read_windows(settings, window, config, loaded.tokenizer)
    return Allocator(model, like, settings.length or model.context, windows, settings.by_head)
