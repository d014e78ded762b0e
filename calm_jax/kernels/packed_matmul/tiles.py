"""The layout that the CPU kernel reads: each array's columns, a tile of them after another.

A tile's weights are then one stream in memory. The arrays keep their shapes and their sizes, since
the last tile is as narrow as it needs to be.
"""

import dataclasses
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from calm_jax.kernels.packed_matmul.code import Code

AnyCode = TypeVar("AnyCode", bound=Code)


def in_tiles(code: AnyCode, tile: int) -> AnyCode:
    """The same code in tiles of this many outputs, or with 0 as it is stored."""
    if code.tile == tile:
        return code

    def move(array: Array) -> Array:
        return _to_tiles(_from_tiles(array, code.tile), tile)

    return dataclasses.replace(jax.tree.map(move, code), tile=tile)


def columns(array: Array, tile: int, outputs: Int[Array, "n"]) -> Array:
    """[rows, n] of an array in tiles."""
    rows, count = array.shape
    first = outputs // tile * tile
    width = jnp.minimum(tile, count - first)
    return array.ravel()[first * rows + jnp.arange(rows)[:, None] * width + outputs % tile]


def _to_tiles(array: Array, tile: int) -> Array:
    if not tile:
        return array
    whole = array.shape[1] // tile
    tiles = array[:, : whole * tile].reshape(len(array), whole, tile).swapaxes(0, 1)
    parts = [tiles.ravel(), array[:, whole * tile :].ravel()]
    return array.__array_namespace__().concatenate(parts).reshape(array.shape)


def _from_tiles(array: Array, tile: int) -> Array:
    if not tile:
        return array
    rows, (whole, rest) = len(array), divmod(array.shape[1], tile)
    tiles, last = array.ravel()[: whole * rows * tile], array.ravel()[whole * rows * tile :]
    tiles = tiles.reshape(whole, rows, tile).swapaxes(0, 1).reshape(rows, whole * tile)
    return array.__array_namespace__().concatenate([tiles, last.reshape(rows, rest)], axis=1)
