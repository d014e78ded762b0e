"""Runtime signals: how sure a model was of each token that it drew."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from calm_jax.decode.branching import zeros_unless
from calm_jax.decode.penalties import Seen
from calm_jax.decode.sampler import Sampler
from calm_jax.models.base import HasLogits, LanguageModel

Signals = dict[str, Shaped[Array, "k ..."]]

LOG_PROBABILITY = "log_probability"
AGREEMENT = "agreement"
ALL_SIGNALS = LOG_PROBABILITY, "entropy", "margin"
LIKELIEST, OF_LIKELIEST = "likeliest", "of_likeliest"  # tokens, and their log-probabilities
ALTERNATIVES = 20  # how many those are


class Observed(NamedTuple):
    """A `Sample` of a block, and the signals of its tokens."""

    value: Int[Array, "k"]
    draws: Int[Array, ""]
    fell_back: Bool[Array, ""]
    signals: Signals


@dataclasses.dataclass(frozen=True)
class Observer:
    """Draws what `sampler` draws. Signals describe the model itself, at temperature 1."""

    sampler: Sampler
    agreement_draws: int = 0  # further candidates for each block of a model without logits
    signals: tuple[str, ...] = (LOG_PROBABILITY,)  # of a model with logits
    gives_signals: bool | Array = True  # if not, they are zeros that cost nothing

    @property
    def values(self) -> np.ndarray:
        """What may differ from slot to slot."""
        return np.append(self.sampler.values, np.float32(bool(self.gives_signals)))

    def with_values(self, values: Float[Array, "settings"]) -> Self:
        sampler = self.sampler.with_values(values[:-1])
        return dataclasses.replace(self, sampler=sampler, gives_signals=values[-1] > 0)

    @property
    def penalises(self) -> bool:
        return self.sampler.penalises

    def __call__(
        self,
        model: LanguageModel,
        hidden: Float[Array, "width"],
        key: PRNGKeyArray,
        seen: Seen | None = None,
        known_tokens: int | None = None,
    ) -> Observed:
        block, draws, fell_back = self.sampler(model, hidden, key, seen, known_tokens)
        if isinstance(model, HasLogits):
            return Observed(block, draws, fell_back, self.describe(model, hidden, block))
        if not self.agreement_draws:
            return Observed(block, draws, fell_back, {})
        # The sampler's own candidates chose the block, and so would flatter it.
        others = model.draw(hidden, jax.random.fold_in(key, 2**31 - 1), self.agreement_draws)
        signals = {AGREEMENT: jnp.mean(others == block, axis=0)}
        return Observed(block, draws + self.agreement_draws, fell_back, signals)

    def describe(
        self, model: HasLogits, hidden: Float[Array, "width"], block: Int[Array, "k"]
    ) -> Signals:
        # The compiler shares these logits with the sampler's, and drops unwanted signals.
        logits = [model.logits(hidden, *block[:place]) for place in range(len(block))]

        def signals() -> Signals:
            each = list(map(_from_logits, logits, block[:, None]))
            return {name: jnp.concatenate([x[name] for x in each]) for name in self.signals}

        return zeros_unless(self.gives_signals, signals)


def _from_logits(logits: Float[Array, "vocab"], token: Int[Array, "1"]) -> Signals:
    top = logits.max()
    log_total = jnp.log(jnp.exp(logits - top).sum())
    log_p = logits - top - log_total
    p = jnp.exp(log_p)
    runner_up = jnp.where(jnp.arange(len(p)) == p.argmax(), 0, p).max()
    highest, likeliest = lax.top_k(logits, min(ALTERNATIVES, len(logits)))
    return {
        LIKELIEST: likeliest[None],
        OF_LIKELIEST: highest[None] - top - log_total,
        LOG_PROBABILITY: logits[token] - top - log_total,  # alone, this needs no `log_p`
        "entropy": -jnp.where(p > 0, p * log_p, 0).sum(keepdims=True),
        "margin": p.max(keepdims=True) - runner_up,
    }
