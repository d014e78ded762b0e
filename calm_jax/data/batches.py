"""Training batches through Grain. A step's batch depends on the seed and the step alone."""

import dataclasses
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from calm_jax.data.shards import Mixture, Split
from calm_jax.text.packing import Packing, pack

_READ_AHEAD = grain.ReadOptions(num_threads=8, prefetch_buffer_size=8)  # batches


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


def training_batches(
    mixture: Mixture,
    *,
    batch_size: int,
    window: int,
    packing: Packing,
    block_size: int,
    seed: int,
    steps: range,
    rows: Sequence[int] | None = None,
) -> Iterator[np.ndarray]:
    """The tokens of each of `steps`, read ahead. A host reads only the `rows` that it asks for."""
    eos, pad = mixture.tokenizer.eos, mixture.tokenizer.pad
    streams = []
    for number, corpus in enumerate(mixture.corpora):
        own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        windows = _Windows(corpus.train, window, packing, block_size, eos, pad, own_seed)
        order = grain.MapDataset.range(len(windows)).shuffle(own_seed).repeat()
        streams.append(order.map_with_index(windows))
    draws = grain.MapDataset.mix(streams, mixture.shares)

    def batch(step: int) -> np.ndarray:
        return np.stack([draws[step * batch_size + row] for row in rows or range(batch_size)])

    batches = grain.MapDataset.range(steps.start, steps.stop).map(batch)
    return iter(batches.to_iter_dataset(_READ_AHEAD))
