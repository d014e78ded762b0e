"""Huffman codes for exponents, within the limits of DFloat11's tables."""

import heapq
from typing import NamedTuple

import numpy as np

from calm_jax.kernels.huffman import FIRST_LINK, MAX_BITS

MAX_TABLES = 1 + 256 - FIRST_LINK


class Codebook(NamedTuple):
    lengths: np.ndarray  # of each symbol's code, or 0
    codes: np.ndarray
    tables: np.ndarray  # as `kernels.huffman` reads them


def build_codebook(counts: np.ndarray) -> Codebook:
    """For 256 counts. Rare symbols count as ever more common until the code is within limits.

    >>> build_codebook(np.bincount([0, 0, 0, 1, 1, 2], minlength=256)).lengths[:4].tolist()
    [1, 2, 2, 0]
    """
    floor = 1
    while True:
        lengths = _lengths(np.where(counts > 0, np.maximum(counts, floor), 0))
        if lengths.max() <= MAX_BITS:
            codes = _canonical(lengths)
            tables = _tables(lengths, codes)
            if tables is not None:
                return Codebook(lengths, codes, tables)
        floor *= 2


def _lengths(counts: np.ndarray) -> np.ndarray:
    trees = sorted((int(counts[symbol]), [symbol]) for symbol in np.flatnonzero(counts))
    lengths = ((counts > 0) & (len(trees) == 1)).astype(np.uint8)  # a lone symbol takes a bit
    while len(trees) > 1:
        (first, left), (second, right) = heapq.heappop(trees), heapq.heappop(trees)
        lengths[left + right] += 1
        heapq.heappush(trees, (first + second, left + right))
    return lengths


def _canonical(lengths: np.ndarray) -> np.ndarray:
    codes, used = np.zeros(256, np.uint64), 0
    for symbol in sorted(np.flatnonzero(lengths), key=lambda symbol: lengths[symbol]):
        spare = MAX_BITS - int(lengths[symbol])
        codes[symbol], used = used >> spare, used + 2**spare
    return codes


def _tables(lengths: np.ndarray, codes: np.ndarray) -> np.ndarray | None:
    symbols = np.flatnonzero(lengths)
    tables = [np.full(256, symbols[0], np.uint8)]
    for symbol in symbols:
        length, table = int(lengths[symbol]), tables[0]
        spare = -length % 8
        *path, last = (int(codes[symbol]) << spare).to_bytes((length + spare) // 8)
        for byte in path:
            if table[byte] < FIRST_LINK:
                if len(tables) == MAX_TABLES:
                    return None
                table[byte] = 256 - len(tables)
                tables.append(np.full(256, symbol, np.uint8))
            table = tables[256 - int(table[byte])]
        table[last : last + 2**spare] = symbol
    return np.stack([*tables, lengths])
