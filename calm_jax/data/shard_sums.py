"""Finds damage in a shard where it is read, so that no start has to read a whole corpus.

Beside a shard is a file with the CRC-32 of each block of its bytes.
"""

import functools
import zlib

import numpy as np

from calm_jax._util.paths import Path, read_range
from calm_jax.errors import InputError

BLOCK = 2**14  # bytes

_IMPLAUSIBLE = bytes(2**12)  # no text gives so many zeros in a row
_REMEDY = "Copy or prepare it again."


class BlockSums:
    """Of the bytes that are added."""

    def __init__(self) -> None:
        self._sums: list[int] = []
        self._room = 0  # in the last block

    def add(self, content: bytes) -> None:
        rest = memoryview(content)
        while rest:
            if not self._room:
                self._sums.append(0)
                self._room = BLOCK
            part, rest = rest[: self._room], rest[self._room :]
            self._sums[-1] = zlib.crc32(part, self._sums[-1])
            self._room -= len(part)

    def to_bytes(self) -> bytes:
        return np.array(self._sums, "<u4").tobytes()


class CheckedShard:
    """A shard without `sums` is checked for what cannot be tokens."""

    def __init__(self, path: Path, sums: Path | None, dtype: np.dtype, vocab_size: int) -> None:
        self._path, self._sums_path, self._dtype, self._vocab_size = path, sums, dtype, vocab_size

    @functools.cached_property
    def _sums(self) -> bytes:
        return self._sums_path.read_bytes() if self._sums_path else b""

    def read(self, first: int, count: int) -> np.ndarray:
        start, stop = first * self._dtype.itemsize, (first + count) * self._dtype.itemsize
        low, high = start // BLOCK, -(-stop // BLOCK)
        content = read_range(self._path, low * BLOCK, high * BLOCK)
        tokens = np.frombuffer(content, self._dtype)
        largest = tokens.max()
        if largest >= self._vocab_size:
            raise InputError(
                f"{self._path} is damaged: it holds the id {largest}, and the vocabulary has "
                f"{self._vocab_size} entries. {_REMEDY}"
            )
        if self._sums_path:
            found = BlockSums()
            found.add(content)
            if found.to_bytes() != self._sums[4 * low : 4 * high]:
                raise InputError(
                    f"{self._path} is damaged: it does not match {self._sums_path.name}. {_REMEDY}"
                )
        elif _IMPLAUSIBLE in content:
            raise InputError(f"{self._path} is damaged: a part of it is all zeros. {_REMEDY}")
        return tokens[(start - low * BLOCK) // self._dtype.itemsize :][:count]
