"""The one table that says which axes of an array the mesh splits.

Without a mesh in force every function here changes nothing, so modules need none.
"""

import math
from collections.abc import Callable, Sequence

import jax
from flax import nnx
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import PyTree

from calm_jax.core.trees import Tree

# Logical axis → the mesh axes that split it. An axis that they do not divide stays whole.
RULES: dict[str, tuple[str, ...]] = {
    "batch": ("slices", "data", "fsdp"),
    "width": ("fsdp",),  # of a weight at rest; it is gathered for each use
    "features": ("tensor",),  # attention heads, and the hidden units of an MLP
}

Axes = tuple[str | None, ...]


def _splitters(mesh: Mesh | AbstractMesh, axis: str | None) -> tuple[str, ...]:
    return tuple(n for n in RULES.get(axis or "", ()) if n in mesh.auto_axes and mesh.shape[n] > 1)


def shards(mesh: Mesh | AbstractMesh, axis: str | None) -> int:
    """Into how many parts `mesh` splits a logical axis."""
    return math.prod(mesh.shape[name] for name in _splitters(mesh, axis))


def spec(mesh: Mesh | AbstractMesh, shape: Sequence[int], axes: Axes) -> PartitionSpec:
    """`axes` name the last dimensions of `shape`, so that they hold for stacked layers too."""
    axes = (None,) * (len(shape) - len(axes)) + axes
    return PartitionSpec(
        *(
            _splitters(mesh, axis) or None if size % shards(mesh, axis) == 0 else None
            for size, axis in zip(shape, axes, strict=True)
        )
    )


def shardings(mesh: Mesh | AbstractMesh, tree: PyTree) -> PyTree:
    """Where each array of a model or an optimiser's state lives, by its `logical_axes`."""

    def place(node: PyTree) -> PyTree:
        axes = getattr(node, "logical_axes", ())
        return jax.tree.map(lambda x: NamedSharding(mesh, spec(mesh, x.shape, axes)), node)

    return jax.tree.map(place, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
    """Asks that `x` be laid out by these logical axes. With none, it is replicated."""
    mesh = jax.sharding.get_abstract_mesh()
    if not any(_splitters(mesh, axis) for axis in RULES):
        return x
    return lax.with_sharding_constraint(x, spec(mesh, x.shape, axes))


def split_batch(x: jax.Array) -> jax.Array:
    return constrain(x, "batch", *[None] * (x.ndim - 1))


def gathered(weight: jax.Array, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """A weight ready for use. It is cast before it travels, and its gradient is scattered back."""
    mesh = jax.sharding.get_abstract_mesh()
    if not any(_splitters(mesh, axis) for axis in axes):
        return weight.astype(dtype)
    in_use = (None if axis == "width" else axis for axis in axes)
    return constrain(constrain(weight, *axes).astype(dtype), *in_use)


def map_shards(
    function: Callable[..., PyTree],
    arrays: Sequence[jax.Array],
    axes: Sequence[Axes],
    out_axes: PyTree,
) -> PyTree:
    """Runs `function` on each device's share of `arrays`, as Pallas kernels require."""
    mesh = jax.sharding.get_abstract_mesh()
    if math.prod(mesh.shape[name] for name in mesh.auto_axes) == 1:
        return function(*arrays)
    whole = {
        axis
        for array, names in zip(arrays, axes, strict=True)
        for size, axis in zip(array.shape, names, strict=True)
        if size % shards(mesh, axis)
    }

    def to_spec(names: Axes) -> PartitionSpec:
        return PartitionSpec(*(None if n in whole else _splitters(mesh, n) or None for n in names))

    return jax.shard_map(
        function,
        in_specs=tuple(map(to_spec, axes)),
        out_specs=jax.tree.map(to_spec, out_axes, is_leaf=lambda node: type(node) is tuple),
        axis_names=frozenset(mesh.auto_axes),
        check_vma=False,
    )(*arrays)


def varying_as(tree: Tree, *others: PyTree) -> Tree:
    """In a user's `shard_map`, a loop's first state must vary over the axes that later ones do."""

    def axes(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    if not jax.sharding.get_abstract_mesh().manual_axes:
        return tree
    wanted = frozenset[str]().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)


def replicated_like(array: jax.Array) -> jax.sharding.Sharding:
    """A whole copy on each of the devices that hold `array`."""
    sharding = array.sharding
    return NamedSharding(sharding.mesh, PartitionSpec()) if hasattr(sharding, "mesh") else sharding
