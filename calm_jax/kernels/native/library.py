"""Loads the compiled CPU kernels that suit this processor."""

import ctypes
import functools
import os
from typing import NamedTuple

import jax

from calm_jax.core.mesh import target_device
from calm_jax.errors import InputError
from calm_jax.kernels.native import build

SETTING = "CALM_CPU_KERNELS"  # names a variant, or is "off"
FOLDER = build.FOLDER

_TARGETS = "calm_packed_matmul", "calm_paged_attention"


class Kernels(NamedTuple):
    variant: str | None
    tile: int = 0  # outputs that the product reads together
    why_not: str = ""


@functools.cache
def kernels() -> Kernels:
    """Registers them with XLA on the first call."""
    wanted = os.environ.get(SETTING, "").strip().lower()
    if wanted == "off":
        return Kernels(None, why_not=f"{SETTING} is off")
    if not (FOLDER / build.library_name("portable")).exists():
        return Kernels(None, why_not="they are not compiled; install again with a C++ compiler")
    try:
        supported = list(build.VARIANTS)[: _open("portable").calm_supported_variants()]
        if wanted and wanted not in supported:
            raise InputError(
                f"{SETTING} is {wanted!r}. On this processor, choose from off, "
                f"{', '.join(supported)}."
            )
        variant = wanted or supported[-1]
        library = _open(variant)
        jax.devices("cpu")  # so that XLA accepts or refuses each target now
        for name in _TARGETS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="cpu")
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return Kernels(None, why_not=f"they do not load ({error})")
    return Kernels(variant, library.calm_tile_width())


def runs_on(device: jax.Device | None = None) -> bool:
    """Whether `device`, by default the one in use, has the `cpu` implementations."""
    return (device or target_device()).platform == "cpu" and kernels().variant is not None


def require() -> Kernels:
    platform = target_device().platform
    if platform != "cpu":
        raise InputError(f"The cpu implementation does not run on a {platform.upper()}.")
    if not kernels().variant:
        raise InputError(f"The CPU kernels are not in use, since {kernels().why_not}.")
    return kernels()


def _open(variant: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(FOLDER / build.library_name(variant)))
