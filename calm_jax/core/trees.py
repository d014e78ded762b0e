"""A pytree's arrays under dotted names, the form in which they are stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import jax
from jaxtyping import PyTree

from calm_jax.errors import InputError

Tree = TypeVar("Tree")

HOST_MEMORY = "pinned_host"  # the kind that offloaded arrays are in


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat:
    """A pytree taken apart once. Doing that to a model takes milliseconds in each compiled call."""

    leaves: list[jax.Array]
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        return cls(*jax.tree.flatten(tree))

    def whole(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)


def name_of(path: jax.tree_util.KeyPath) -> str:
    words = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return ".".join(word for word in words if word != "value")  # wrappers' own attribute


def named_arrays(tree: PyTree) -> dict[str, Any]:
    """For example `{"backbone.layers.attention.queries.weight": …}`, in the order of the leaves."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def with_arrays(template: Tree, arrays: Mapping[str, Any]) -> Tree:
    """`template` with each leaf replaced by the array of its name, which must have its shape."""
    wanted = named_arrays(template)
    unmatched = sorted(wanted.keys() ^ arrays.keys())
    if unmatched:
        raise InputError(f"The weights and the config disagree on whether {unmatched[0]} exists.")
    for name, leaf in wanted.items():
        if arrays[name].shape != leaf.shape:
            raise InputError(
                f"{name} has the shape {arrays[name].shape}, and the config implies {leaf.shape}."
            )
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])


def count_elements(tree: PyTree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def resident_bytes(tree: PyTree) -> int:
    """What a model's arrays take of device memory, each counted once. Offloaded ones take none."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    return sum(array.nbytes for array in arrays if array.sharding.memory_kind != HOST_MEMORY)
