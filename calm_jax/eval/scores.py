"""What each metric returns. The reference page on evaluation explains the fields."""

from typing import TypeAlias

from calm_jax._util.results import Result, result

ByOrder: TypeAlias = list[float | None]  # for n-grams of 1 to 4 tokens, None where there are none


@result
class NgramScores(Result):
    """Brier-1 to -4 in percent, and the two rates that they are made of."""

    brier: ByOrder
    brier_stderr: ByOrder
    accuracy: ByOrder
    collision: ByOrder


@result
class RunScores(NgramScores):
    """Of the run of four tokens that begins at `start` in a block."""

    start: int
    brier_lm: float | None


@result
class PooledScores(NgramScores):
    """Over all runs of a block, which itself is one position."""

    fallback_rate: float
    positions: int


@result
class _Scored(Result):
    windows: int
    split: str | None = None
    kv: str | tuple[object, ...] | None = None  # its name, or the bits of a `CacheFormat`


@result
class BrierScores(_Scored, PooledScores):
    """What `evaluate` returns for the metric "brier". With a `curve`, it is the first point."""

    brier_lm: float | None
    brier_by_start: list[RunScores]
    window: int
    samples: int
    block_size: int
    temperature: float
    candidates: int | None
    mean_accuracy: float
    mean_collision: float
    offsets: list[PooledScores] | None = None
    curve: "list[BrierScores] | None" = None


@result
class PerplexityScores(_Scored):
    """What `evaluate` returns for the metric "perplexity". The cross-entropy is in nats."""

    perplexity: float
    cross_entropy: float
    cross_entropy_stderr: float | None
    tokens: int
    window: int


@result
class ReconstructionScores(_Scored):
    """What `evaluate` returns for the metric "reconstruction"."""

    reconstruction_accuracy: float
    sampled_reconstruction_accuracy: float
    accuracy_under_noise: dict[str, float]
    std: float
    kl: float
    collapsed_dimensions: int
    latent_size: int
    tokens: int


Scores: TypeAlias = BrierScores | PerplexityScores | ReconstructionScores
