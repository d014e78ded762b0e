"""How a stream of documents, each ending in EOS, is laid out in blocks."""

from typing import Literal

import numpy as np

# "documents": each keeps its EOS and is padded to whole blocks.
# "paper": documents run on without EOS or padding, so a model never learns to stop.
Packing = Literal["documents", "paper"]


def pack(
    tokens: np.ndarray,
    packing: Packing,
    block_size: int,
    *,
    eos: int,
    pad: int,
    rng: np.random.Generator | None = None,
    lead: int = 0,
) -> np.ndarray:
    """Lays out `tokens`, which may start and end inside a document.

    `lead` pads precede each run of tokens, or with an `rng` 0 to K − 1. A model that trained on
    those can continue a prompt of any length once it is padded on the left to whole blocks.
    """
    if packing == "paper":
        return np.pad(tokens[tokens != eos], (lead, 0), constant_values=pad)
    starts = np.flatnonzero(np.r_[True, tokens[:-1] == eos])
    lengths = np.diff(starts, append=len(tokens))
    before = (
        np.full_like(starts, lead) if rng is None else rng.integers(block_size, size=len(starts))
    )
    after = -(before + lengths) % block_size
    shifts = np.cumsum(before + after) - after
    packed = np.full(len(tokens) + shifts[-1] + after[-1], pad, tokens.dtype)
    packed[np.arange(len(tokens)) + np.repeat(shifts, lengths)] = tokens
    return packed
