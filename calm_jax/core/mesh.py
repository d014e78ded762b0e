"""The device mesh."""

import math
import os
import re
from collections.abc import Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AxisType, Mesh

from calm_jax.errors import InputError

# From the slowest links to the fastest. `slices` follows from the devices.
MESH_AXES = ("slices", "data", "fsdp", "tensor")

_GENERATIONS = {"V": 7, "T": 7, "A": 8, "L": 8, "H": 9, "B": 10}  # by the letter of a GPU's name


def read_mesh(spec: str | None) -> dict[str, int]:
    """The sizes in a `spec` such as "fsdp=16,tensor=2"."""
    given = {}
    for part in spec.split(",") if spec else []:
        name, _, size = (word.strip() for word in part.lower().partition("="))
        if name not in MESH_AXES or name in given or not size.isdecimal() or int(size) < 1:
            raise InputError(
                f"Cannot read {part!r} in `mesh`. Write AXIS=SIZE pairs, such as fsdp=4,tensor=2, "
                f"with each axis once; the axes are {', '.join(MESH_AXES)}."
            )
        given[name] = int(size)
    return given


def mesh_shape(spec: str | None, devices: int, slices: int = 1) -> dict[str, int]:
    """Unless `spec` gives it, `data` takes what is left."""
    given = read_mesh(spec)
    shape = dict.fromkeys(MESH_AXES, 1) | {"slices": slices} | given
    if slices > 1 and shape["slices"] != slices:
        raise InputError(f"`mesh` {spec} does not match the {slices} slices that there are.")
    needed = math.prod(shape.values())
    if needed > devices:
        raise InputError(f"`mesh` {spec} needs {needed} devices, and there are {devices}.")
    if "data" not in given:
        if devices % needed:
            raise InputError(f"`mesh` {spec} does not divide the {devices} devices.")
        shape["data"] = devices // needed
    return shape


def make_mesh(spec: str | None = None, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh for `spec`, by default over all devices and with all of them sharing the batch."""
    whole_job = devices is None and jax.process_count() > 1
    devices = devices or jax.devices()
    on_tpu = devices[0].platform == "tpu"
    slices = len({getattr(device, "slice_index", 0) for device in devices}) if on_tpu else 1
    sizes = tuple(mesh_shape(spec, len(devices), slices).values())
    if (whole_job or slices > 1) and math.prod(sizes) != len(devices):
        raise InputError(f"On several hosts, `mesh` {spec} must use all {len(devices)} devices.")
    devices = devices[: math.prod(sizes)]
    if slices > 1:
        grid = mesh_utils.create_hybrid_device_mesh(
            (1, *sizes[1:]), (slices, 1, 1, 1), devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def target_device() -> jax.Device | AbstractDevice:
    """The device that code is being traced for, which need not be attached."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    is_elsewhere = device and device.device_kind != jax.devices()[0].device_kind
    return device if is_elsewhere and device.platform != "cpu" else jax.devices()[0]


def is_attached(device: jax.Device | AbstractDevice) -> bool:
    return device.device_kind == jax.devices()[0].device_kind


def cuda_generation(device: jax.Device | AbstractDevice) -> int:
    """The major compute capability: 8 for Ampere, 9 for Hopper, and 0 if it is not NVIDIA's."""
    if not hasattr(device, "compute_capability"):
        return generation_by_name(device.device_kind)
    major = str(device.compute_capability).partition(".")[0]
    return int(major) if major.isdigit() else 0  # AMD reports a name, such as "gfx942"


def generation_by_name(device_kind: str) -> int:
    """`cuda_generation` of a GPU that is not attached."""
    match = re.match(r"(?:Tesla|NVIDIA) ([A-Z])\d", device_kind)
    return _GENERATIONS.get(match[1], 0) if match else 0


def device_memory() -> int:
    """The bytes of one device, which for a CPU are the machine's."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["bytes_limit"]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def as_mesh(mesh: str | Mesh | None) -> Mesh:
    """What a `mesh` argument means. None is the mesh in force, if there is one."""
    if mesh is None and not jax.sharding.get_mesh().empty:
        return jax.sharding.get_mesh()
    return mesh if isinstance(mesh, Mesh) else make_mesh(mesh)
