"""Training batches through Grain. A step's batch depends on the seed and the step alone."""

import dataclasses
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from calm_jax.data.shards import Mixture, Split
from calm_jax.text.packing import Packing, pack
from calm_jax.text.pairs import lay_out_pairs

_THREADS = 32  # a bucket is slow to answer each read
_BATCHES_AHEAD = 4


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


@dataclasses.dataclass(frozen=True)
class _Pairs:
    windows: np.ndarray

    def __len__(self) -> int:
        return len(self.windows)

    def __call__(self, draw: int, number: int) -> np.ndarray:
        return self.windows[number]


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
    """The tokens of each of `steps`, read ahead. A host reads only the `rows` that it asks for.

    A negative token is only context; see `text.pairs`.
    """
    eos, pad = mixture.tokenizer.eos, mixture.tokenizer.pad
    streams = []
    for number, corpus in enumerate(mixture.corpora):
        own_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
        windows: _Windows | _Pairs
        if corpus.has_pairs:
            specials = {"eos": eos, "pad": pad, "filler": mixture.tokenizer.filler(packing)}
            windows = _Pairs(lay_out_pairs(corpus.train[:], window, block_size, **specials))
        else:
            windows = _Windows(corpus.train, window, packing, block_size, eos, pad, own_seed)
        order = grain.MapDataset.range(len(windows)).shuffle(own_seed).repeat()
        streams.append(order.map_with_index(windows))
    draws = grain.MapDataset.mix(streams, mixture.shares)

    rows = rows or range(batch_size)

    def window_at(index: int) -> np.ndarray:
        step, row = divmod(index, len(rows))
        return draws[step * batch_size + rows[row]]

    ours = grain.MapDataset.range(steps.start * len(rows), steps.stop * len(rows)).map(window_at)
    ahead = max(_BATCHES_AHEAD * len(rows), _THREADS)
    return iter(ours.to_iter_dataset(grain.ReadOptions(_THREADS, ahead)).batch(len(rows)))
