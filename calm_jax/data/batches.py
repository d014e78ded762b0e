"""Training batches through Grain. A step's batch depends on the seed and the step alone."""

import dataclasses
from collections.abc import Iterator

import grain
import numpy as np

from calm_jax.data.shards import Corpus, Split
from calm_jax.errors import InputError
from calm_jax.text.packing import Packing, pack


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Turns the n-th draw of a window's number into its packed tokens."""

    stream: Split
    window: int
    packing: Packing
    block_size: int
    eos: int
    pad: int
    seed: int

    def __len__(self) -> int:
        return len(self.stream) // self.window

    def __call__(self, draw: int, number: int) -> np.ndarray:
        # Padding pushes a window's last tokens out, so each epoch cuts the stream elsewhere.
        shift = np.random.default_rng([self.seed, 0, draw // len(self)]).integers(self.window)
        start = (number * self.window + shift) % len(self.stream)
        # Dropping EOS can halve the tokens, and the stream wraps around.
        wanted = 2 * self.window if self.packing == "paper" else self.window
        tokens = self.stream[start : start + wanted]
        tokens = np.concatenate([tokens, self.stream[: wanted - len(tokens)]])
        rng = np.random.default_rng([self.seed, 1, draw])
        packed = pack(tokens, self.packing, self.block_size, eos=self.eos, pad=self.pad, rng=rng)
        return np.resize(packed, self.window)


def require_one_batch(corpus: Corpus, batch_size: int, window: int) -> None:
    if len(corpus.train) < batch_size * window:
        raise InputError(
            f"{corpus.folder} has {len(corpus.train):,} training tokens, and one batch needs "
            f"{batch_size * window:,} ({batch_size} windows of {window}). Add text, or lower "
            "--batch-size or data.window."
        )


def training_batches(
    corpus: Corpus,
    *,
    batch_size: int,
    window: int,
    packing: Packing,
    block_size: int,
    seed: int,
    steps: range,
) -> Iterator[np.ndarray]:
    """The [batch_size, window] tokens of each of `steps`, read ahead in the background."""
    require_one_batch(corpus, batch_size, window)
    eos, pad = corpus.tokenizer.eos, corpus.tokenizer.pad
    windows = _Windows(corpus.train, window, packing, block_size, eos, pad, seed)
    batches = (
        grain.MapDataset.range(len(windows))
        .shuffle(seed)
        .repeat()
        .map_with_index(windows)
        .batch(batch_size)
        .slice(slice(steps.start, steps.stop))
    )
    return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)))
