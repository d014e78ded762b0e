"""Huffman decoding by DFloat11's tables.

A stream is 32-bit words, read from the highest bit down, with one to spare at its end. A table is
indexed by the stream's next byte. An entry below 240 is the symbol, and an entry v from there on
says to look up the byte after that in table 256 − v. The last row holds each symbol's length.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, UInt8, UInt32

FIRST_LINK, MAX_BITS = 240, 32


def _at(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _symbol(words: Array, tables: Array, depth: int, position: Array) -> Array:
    """The one at each bit position. No code is longer than `depth` bytes."""
    index, offset = (position >> 5).astype(jnp.int32), position & 31
    window = _at(words, index) << offset | _at(words, index + 1) >> 1 >> (31 - offset)
    entries, table = tables.ravel(), jnp.int32(0)
    for level in range(depth):
        byte = (window >> (24 - 8 * level) & 255).astype(jnp.int32)
        entry = _at(entries, 256 * table + byte).astype(jnp.int32)
        symbol: Array = jnp.where(symbol >= FIRST_LINK, entry, symbol) if level else entry
        table = -symbol & 31
    return symbol.astype(jnp.uint8)


def _length(tables: Array, symbol: Array) -> Array:
    return _at(tables[-1], symbol.astype(jnp.int32)).astype(jnp.uint32)


def decode(
    words: UInt32[Array, "words"],
    tables: UInt8[Array, "tables 256"],
    starts: UInt32[Array, "runs n"],
    *,
    count: int,
    depth: int,
) -> UInt8[Array, "runs count n"]:
    """The `count` symbols from each of these bit positions on."""

    def step(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        position, symbols = state
        symbols = symbols.at[:, index].set(_symbol(words, tables, depth, position))
        # Read back, or XLA would look the symbol up a second time for its length.
        return position + _length(tables, symbols[:, index]), symbols

    # A scan's outputs start as zeros, which XLA would allocate for every layer at once.
    unwritten = jnp.repeat(starts.astype(jnp.uint8)[:, None], count, 1)
    return lax.fori_loop(0, count, step, (starts, unwritten))[1]


@functools.partial(jax.jit, static_argnames="depth")
def skip(
    words: UInt32[Array, "words"],
    tables: UInt8[Array, "tables 256"],
    starts: UInt32[Array, "places"],
    ends: UInt32[Array, "places"],
    most: UInt32[Array, "places"],
    *,
    depth: int,
) -> tuple[UInt32[Array, "places"], UInt32[Array, "places"]]:
    """Passes at `most` symbols that start before `ends`. Gives new positions and counts."""

    def going(state: tuple[Array, Array]) -> Array:
        return (state[0] < ends) & (state[1] < most)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        length = _length(tables, _symbol(words, tables, depth, state[0]))
        return state[0] + going(state) * length, state[1] + going(state)

    return lax.while_loop(lambda state: going(state).any(), step, (starts, jnp.zeros_like(starts)))
