"""DFloat11's published layout (Zhang et al., 2025): matrices in one Huffman-coded stream."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import PyTree

from calm_jax.errors import InputError
from calm_jax.kernels import huffman
from calm_jax.kernels.huffman import FIRST_LINK, MAX_BITS
from calm_jax.weights.codebook import MAX_TABLES, Codebook, build_codebook
from calm_jax.weights.huffman import Huffman
from calm_jax.weights.packed import bfloat16_bits, require_size, rounded_up

CHUNK_BYTES, BLOCK_CHUNKS = 8, 512  # a CUDA thread's share, and the threads in a block

_CHUNK = 8 * CHUNK_BYTES  # bits
_GAP_BITS = 5
_RUN = 128  # weights, at most
_SYMBOLS_AT_ONCE, _CHUNKS_AT_ONCE = 2**18, 2**13


def can_hold(matrix: np.ndarray) -> bool:
    """Exponents from 240 on, those of Inf, NaN and sizes over 10³⁴, would read as links."""
    return bool((bfloat16_bits(matrix) >> 7 & 255).max() < FIRST_LINK)


class Stream(NamedTuple):
    """The tensors of one group of matrices, under their published names."""

    luts: np.ndarray
    encoded_exponent: np.ndarray
    sign_mantissa: np.ndarray
    gaps: np.ndarray  # 5 bits for each chunk: how far into it its first code starts
    output_positions: np.ndarray  # the bytes of a uint32 for each block: the weights before it
    split_positions: np.ndarray  # the weights before each matrix but the first

    @classmethod
    def encode(cls, matrices: Sequence[np.ndarray]) -> Self:
        """From bfloat16 matrices of [outputs, inputs], as PyTorch has them."""
        require_size(sum(matrix.size for matrix in matrices))
        if not all(map(can_hold, matrices)):
            raise InputError("DFloat11 cannot hold Inf, NaN or sizes over 1e34. Use lossless.")
        bits = np.concatenate([bfloat16_bits(matrix).ravel() for matrix in matrices])
        exponents = (bits >> 7).astype(np.uint8)
        parts = np.array_split(exponents, -(-len(bits) // _SYMBOLS_AT_ONCE))
        book = build_codebook(np.sum([np.bincount(part, minlength=256) for part in parts], 0))
        encoded, gaps, firsts = _write(parts, book)
        gaps = np.pad(gaps, (0, -len(gaps) % BLOCK_CHUNKS))
        return cls(
            luts=book.tables,
            encoded_exponent=encoded,
            sign_mantissa=(bits >> 8 & 128 | bits & 127).astype(np.uint8),
            gaps=np.packbits(np.unpackbits(gaps[:, None], 1)[:, -_GAP_BITS:]),
            output_positions=np.append(firsts[::BLOCK_CHUNKS], len(bits)).astype("<u4").view("u1"),
            split_positions=np.cumsum([matrix.size for matrix in matrices], dtype=np.int64)[:-1],
        )

    def split(
        self, shapes: Sequence[tuple[int, ...]], block_chunks: int = BLOCK_CHUNKS
    ) -> list[Huffman]:
        """Its matrices of [outputs, inputs], once every code is seen to agree with the index."""
        sizes = [math.prod(shape) for shape in shapes]
        offsets = np.cumsum([0, *sizes])
        _require(all(array.dtype == np.uint8 for array in self[:4]), "tensors are not bytes")
        _require(self.sign_mantissa.shape == (offsets[-1],), "size does not fit the config")
        _require(
            np.array_equal(self.split_positions, offsets[1:-1]),
            "split_positions do not fit the config",
        )
        reader = _Reader(self, block_chunks)
        matrices = []
        for first, (outputs, inputs) in zip(offsets, shapes, strict=False):
            runs, stop = -(-inputs // _RUN), first + outputs * inputs
            within = -(-inputs // runs) * np.arange(runs)[:, None]
            places = reader.locate(np.append(first + within + inputs * np.arange(outputs), stop))
            low, high = places[0] // 32, places[-1] // 32 + 2
            _require(high - low < 2**32 // 32, "exponents take over 512 MB in one matrix")
            words = reader.words[low:high]
            arrays: PyTree = {
                "words": np.pad(words, (0, rounded_up(len(words), 8) - len(words))),
                "tables": self.luts,
                "starts": (places[:-1] - 32 * low).astype(np.uint32).reshape(runs, outputs),
                "fractions": self.sign_mantissa[first:stop].reshape(outputs, inputs).T,
            }
            matrices.append(Huffman(inputs=inputs, is_table=True, depth=reader.depth, **arrays))
        return matrices


def _write(parts: list[np.ndarray], book: Codebook) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The stream's bytes, and for each chunk its gap and the number of its first symbol."""
    total = sum(int(book.lengths[part].sum()) for part in parts)
    words = np.zeros(total // 32 + 2, np.uint32)
    at_the_top = book.codes << (64 - np.maximum(book.lengths, 1)).astype(np.uint64)
    gaps, firsts, bit, symbol = [], [], 0, 0
    for part in parts:
        edges = bit + np.append(0, book.lengths[part].cumsum(dtype=np.int64))
        starts = edges[:-1]
        # No code is longer than a word, so one starts in every word, and may run into the next.
        heads = np.flatnonzero(np.diff(starts >> 5, prepend=-1))
        pairs = np.add.reduceat(at_the_top[part] >> (starts & 31).astype(np.uint64), heads)
        words[bit // 32 :][: len(pairs)] |= (pairs >> 32).astype(np.uint32)
        words[bit // 32 + 1 :][: len(pairs)] |= pairs.astype(np.uint32)
        chunks = np.arange(bit + -bit % _CHUNK, edges[-1], _CHUNK)
        first = np.searchsorted(edges, chunks)
        gaps.append((edges[first] - chunks).astype(np.uint8))
        firsts.append(symbol + first)
        bit, symbol = int(edges[-1]), symbol + len(part)
    encoded = words.astype(">u4").view(np.uint8)[: -(-total // 8)]
    return encoded, np.concatenate(gaps), np.concatenate(firsts)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise InputError(f"its {problem}")


class _Reader:
    """Counts the symbols in every chunk, which both checks the stream and lets it be searched."""

    def __init__(self, stream: Stream, block_chunks: int) -> None:
        encoded, size = stream.encoded_exponent.ravel(), len(stream.sign_mantissa)
        chunks = -(-len(encoded) // CHUNK_BYTES)
        padded = np.pad(encoded, (0, (chunks + 1) * CHUNK_BYTES - len(encoded)))
        self.words = padded.view(">u4").astype(np.uint32)
        self._tables = _checked_tables(stream.luts)
        self.depth = -(-int(stream.luts[-1].max()) // 8)
        _require(0 < chunks * _GAP_BITS <= 8 * stream.gaps.size, "gaps are cut off")
        fields = np.unpackbits(stream.gaps, count=chunks * _GAP_BITS).reshape(chunks, _GAP_BITS)
        self._gaps = np.packbits(fields, 1)[:, 0] >> (8 - _GAP_BITS)
        ends, counts = self._skip(np.arange(chunks), np.full(chunks, _CHUNK))
        self._firsts = np.append(0, counts.cumsum(dtype=np.int64))
        _require(self._firsts[-1] >= size, "encoded_exponent is cut off")
        used = np.searchsorted(self._firsts, size)  # the rest is filler
        _require(
            self._gaps[0] == 0 and np.array_equal(ends[: used - 1] - _CHUNK, self._gaps[1:used]),
            "encoded_exponent and gaps disagree",
        )
        blocks = self._firsts[:used:block_chunks].astype("<u4").tobytes()
        _require(
            stream.output_positions.tobytes().startswith(blocks),
            "encoded_exponent and output_positions disagree",
        )
        last_byte = -(-self.locate(np.array([size]))[0] // 8)
        _require(last_byte == len(encoded), "encoded_exponent has the wrong length")

    def locate(self, symbols: np.ndarray) -> np.ndarray:
        """The bit at which each starts."""
        chunks = np.searchsorted(self._firsts[:-1], symbols, "right") - 1
        return _CHUNK * chunks + self._skip(chunks, symbols - self._firsts[chunks])[0]

    def _skip(self, chunks: np.ndarray, most: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In batches of one size, each chunk with a copy of its words, so that it compiles once."""
        origins, results = 2 * _CHUNK * np.arange(_CHUNKS_AT_ONCE, dtype=np.uint32), []
        for first in range(0, len(chunks), _CHUNKS_AT_ONCE):
            batch, limits = (
                np.resize(array[first : first + _CHUNKS_AT_ONCE], _CHUNKS_AT_ONCE)
                for array in (chunks, most)
            )
            words = self.words[2 * batch[:, None] + np.arange(4)].ravel()
            bounds = origins + self._gaps[batch], origins + _CHUNK, limits.astype(np.uint32)
            ends, counts = huffman.skip(words, self._tables, *bounds, depth=self.depth)
            results.append(np.stack([np.asarray(ends) - origins, counts]).astype(np.uint8))
        ends, counts = np.concatenate(results, 1)[:, : len(chunks)]
        return ends, counts


def _checked_tables(luts: np.ndarray) -> np.ndarray:
    """Filled up to one shape.

    DFloat11 leaves stale entries where no code leads, so only one that is used counts as damage.
    It gives a symbol without a length, and that gets one which no gap agrees with.
    """
    _require(
        luts.ndim == 2 and luts.shape[1] == 256 and 2 <= len(luts) <= MAX_TABLES + 1,
        "luts have the wrong shape",
    )
    tables, lengths = luts[:-1], luts[-1]
    _require(
        0 < lengths.max() <= MAX_BITS
        and not lengths[FIRST_LINK:].any()
        and np.all(256 - tables[tables >= FIRST_LINK].astype(int) < len(tables)),
        "luts are damaged",
    )
    lengths = np.where(lengths > 0, lengths, 2 * _CHUNK)
    return np.concatenate([np.resize(tables, (MAX_TABLES, 256)), lengths[None]])
