"""The device mesh, and the one table that says which axes of an array it splits."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from calm_jax.errors import InputError

MESH_AXES = ("data",)

# Logical axis → the mesh axes that split it.
RULES: dict[str, tuple[str, ...]] = {"batch": ("data",)}


def make_mesh(spec: str | None = None, devices: Sequence[Any] | None = None) -> Mesh:
    """The mesh for a `spec` such as "data=4". By default all devices share the batch."""
    devices = devices or jax.devices()
    sizes = dict.fromkeys(MESH_AXES, 1)
    for part in (spec or f"data={len(devices)}").split(","):
        name, _, size = (word.strip() for word in part.partition("="))
        if name not in sizes or not size.isdecimal() or int(size) < 1:
            raise InputError(
                f"Cannot read {part!r} in --mesh. Write AXIS=SIZE, such as data={len(devices)}; "
                f"the axes are: {', '.join(MESH_AXES)}."
            )
        sizes[name] = int(size)
    needed = math.prod(sizes.values())
    if needed > len(devices):
        raise InputError(f"--mesh {spec} needs {needed} devices, and JAX sees {len(devices)}.")
    auto = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), MESH_AXES, auto, devices=devices[:needed])


def sharding(mesh: Mesh, *axes: str | None) -> NamedSharding:
    """How `mesh` holds an array with these logical axes. With none, it is replicated."""
    return NamedSharding(mesh, PartitionSpec(*(RULES[axis] if axis else None for axis in axes)))


def split_batch(x: jax.Array) -> jax.Array:
    """Asks that the leading axis of `x` be split as a batch, if a mesh is in force."""
    mesh = jax.sharding.get_abstract_mesh()
    split = tuple(name for name in RULES["batch"] if name in mesh.auto_axes)
    return lax.with_sharding_constraint(x, PartitionSpec(split)) if split else x


def batch_shards(mesh: Mesh) -> int:
    """Into how many parts `mesh` splits a batch."""
    return math.prod(mesh.shape[axis] for axis in RULES["batch"])


def map_batch_shards(function: Callable[..., Any], in_axes: Any, out_axes: Any) -> Any:
    """Runs `function` on each device's share of the batch, as Pallas kernels require.

    The axes say where each argument and result has its batch, as for `jax.vmap`. Without a mesh,
    or inside the caller's own `shard_map`, this is `function` itself.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if math.prod(mesh.shape[name] for name in mesh.auto_axes) == 1:
        return function
    split = tuple(name for name in RULES["batch"] if name in mesh.auto_axes) or mesh.auto_axes
    shards = math.prod(mesh.shape[name] for name in split)

    def spec(axis: int | None) -> PartitionSpec:
        return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, split)

    def pad(x: jax.Array, axis: int | None) -> jax.Array:
        return jnp.pad(x, [(0, -n % shards if i == axis else 0) for i, n in enumerate(x.shape)])

    def mapped(*arguments: jax.Array) -> Any:
        results = jax.shard_map(
            function,
            in_specs=tuple(map(spec, in_axes)),
            out_specs=jax.tree.map(spec, out_axes),
            axis_names=frozenset(mesh.auto_axes),
            check_vma=False,
        )(*map(pad, arguments, in_axes))
        size = arguments[0].shape[in_axes[0]]
        return jax.tree.map(lambda x, a: lax.slice_in_dim(x, 0, size, axis=a), results, out_axes)

    return mapped
