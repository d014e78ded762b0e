"""A part of a corpus, for evaluation."""

from typing import NamedTuple

import numpy as np


class Text(NamedTuple):
    tokens: np.ndarray
    split: str  # "valid" or "train" of a prepared folder, or "text"
    pairs: bool


class Extent(NamedTuple):
    """How much text is enough for the windows that will be scored."""

    tokens: int | None
    windows: int | None
    by_document: bool = False  # each of the first windows comes from another document

    def documents(self, pairs: bool) -> int:
        """A pair's prompt may be any length, so its tokens say nothing of its windows."""
        return (self.windows or 0) if pairs or self.by_document else 0
