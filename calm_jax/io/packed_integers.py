"""What other tools' quantized checkpoints share: integers packed into words, in groups."""

import numpy as np

from calm_jax.errors import InputError
from calm_jax.kernels.packed_matmul.code import UNIT
from calm_jax.weights import LowBit


def require(holds: object, problem: str) -> None:
    if not holds:
        raise InputError(f"its {problem}")


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Each column is one stream of bits, lowest first, so a 3-bit field may straddle two words."""
    padded = np.pad(words.view(np.uint32), [(0, -len(words) % bits), (0, 0)])
    units = padded.reshape(-1, bits, words.shape[1])
    fields = np.empty((len(units), UNIT, words.shape[1]), np.uint8)
    for place in range(UNIT):
        word, shift = divmod(place * bits, 32)
        value = units[:, word] >> shift
        if shift + bits > 32:
            value |= units[:, word + 1] << (32 - shift)
        fields[:, place] = value & (2**bits - 1)
    return fields.reshape(-1, words.shape[1])[: len(words) * 32 // bits]


def low_bit(
    integers: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    groups: np.ndarray | None,
    bits: int,
    size: int,
) -> LowBit:
    """`groups` gives each input's. Sorting by it makes them contiguous again after act-order."""
    inputs, outputs = integers.shape
    require(np.isfinite(scales).all(), "scales are not finite")
    size = size if groups is None else int(np.sum(groups == 0))
    size = inputs + -inputs % UNIT if len(scales) == 1 else size
    require(
        isinstance(size, int) and size > 0 and size % UNIT == 0,
        f"groups have {size} inputs, and only multiples of {UNIT} are supported",
    )
    require(
        scales.shape == zeros.shape == (-(-inputs // size), outputs),
        "scales and zero points do not fit its weight",
    )
    order = None
    regular = np.arange(inputs) // size
    if groups is not None and not np.array_equal(groups, regular):
        order = np.argsort(groups, kind="stable").astype(np.int32)
        require(np.array_equal(groups[order], regular), "g_idx has groups of unequal size")
        integers = integers[order]
    return LowBit.from_integers(integers, scales, zeros, bits=bits, group_size=size, order=order)
