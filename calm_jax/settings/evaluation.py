"""How a model is scored on text."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Literal

from calm_jax._util.config import Bound, Count
from calm_jax._util.types import PathLike
from calm_jax.settings import common, readers
from calm_jax.settings.base import Help
from calm_jax.settings.reading import Reading

Metric = Literal["brier", "perplexity", "reconstruction"]

Samples = Annotated[
    int, Bound(lambda n: 2 <= n <= 1024, "from 2 to 1024"), Help("Draws at each position.", "S")
]
WindowsAtOnce = Annotated[Count, Help("Windows at a time.", "N")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluating(Reading):
    metric: Annotated[
        Metric | None, Help("By default brier, or reconstruction for an autoencoder.")
    ] = None
    window: Annotated[
        Count | None, Help("By default the one that the model trained on, or else 256.", "TOKENS")
    ] = None
    samples: Samples = 16
    max_windows: Annotated[Count | None, Help("Score only the first so many.", "N")] = None
    every_offset: Annotated[
        bool, Help("Score after every token, and not only at the starts of blocks.")
    ] = False
    temperature: Annotated[
        float | Sequence[float],
        Help(
            "Such as 1, 0.7 or 1/3. Several give the accuracy–collision curve.",
            "T,T",
            readers.fractions,
            repeats=True,
        ),
    ] = ()
    candidates: Annotated[
        int | Sequence[int],
        Help(
            "CALM's draws for a block: 200, or 16 by token. Several also give a curve.",
            "N,N",
            readers.whole_numbers,
            repeats=True,
        ),
    ] = ()
    by_token: common.ByToken = False
    plot: Annotated[PathLike | None, Help("Draw the curve in this file.", "PNG")] = None
    overwrite: common.Overwrite = False
    kv: common.Kv = "exact"
    batch_size: WindowsAtOnce = 8
    seed: common.Seed = 0
