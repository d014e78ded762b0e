"""Chooses the next block of either kind of model, at a temperature."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from calm_jax.decode.semantic import Neighbours, with_neighbours
from calm_jax.decode.temperature import (
    Sample,
    order,
    sample_batch,
    sample_batch_lazily,
    sample_exact,
)
from calm_jax.errors import InputError
from calm_jax.models.base import DrawsLazily, HasLogits, LanguageModel
from calm_jax.text.tokenizer import Tokenizer

MAX_CANDIDATES, MAX_NEIGHBOURS = 2**16, 256

_CANDIDATES, _EXACT_BUDGET, _EXACT_CHUNK = 200, 4096, 32
_SEMANTIC_TOP_K = 20
_COLDEST = 1e-30  # dividing by a lower temperature would overflow


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampler:
    """Hashable settings, which `generate` documents."""

    temperature: float = 1.0
    candidates: int | None = None
    exact: bool = False
    top_k: int | None = None
    top_p: float = 1.0
    semantic: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"The temperature must be 0 or more, not {self.temperature}.")
        if self.candidates is not None and not 1 <= self.candidates <= MAX_CANDIDATES:
            raise InputError(
                f"--candidates is from 1 to {MAX_CANDIDATES:,}, not {self.candidates}."
            )
        if not 0 < self.top_p <= 1 or (self.top_k is not None and self.top_k < 1):
            raise InputError("--top-p is above 0 and at most 1, and --top-k is at least 1.")
        if self.semantic is not None and not 1 <= self.semantic <= MAX_NEIGHBOURS:
            raise InputError(
                f"--semantic takes 1 to {MAX_NEIGHBOURS} neighbours, not {self.semantic}."
            )

    @property
    def budget(self) -> int:
        """The most draws for one block."""
        return self.candidates or (_EXACT_BUDGET if self.exact else _CANDIDATES)

    def check(self, model: LanguageModel) -> None:
        if isinstance(model, HasLogits):
            return
        order(self.temperature)
        if self.top_k or self.top_p < 1 or self.semantic:
            raise InputError(
                "--top-k, --top-p and --semantic need logits, which CALM does not have. Lower "
                "--temperature."
            )

    def equip(self, model: LanguageModel, tokenizer: Tokenizer) -> LanguageModel:
        """The model to call this sampler with."""
        if self.semantic:
            return with_neighbours(model, tokenizer.content_ids(), self.semantic)
        return model

    def draws_at_once(self, model: LanguageModel) -> int:
        if isinstance(model, HasLogits) or self.temperature == 1:
            return 1
        return _EXACT_CHUNK if self.exact else self.budget

    def __call__(self, model: Any, hidden: Float[Array, "width"], key: PRNGKeyArray) -> Sample:
        if self.semantic:
            return self._semantically(model.logits(hidden), model.neighbours, key)
        if isinstance(model, HasLogits):
            token = self._from_logits(model.logits(hidden), key)
            return Sample(token[None], jnp.int32(1), jnp.bool(False))
        draw, block_size = functools.partial(model.draw, hidden), model.block_size
        if self.temperature == 1:
            return Sample(draw(key, 1)[0], jnp.int32(1), jnp.bool(False))
        if self.exact:
            return sample_exact(draw, key, self.temperature, self.budget, chunk=_EXACT_CHUNK)
        if isinstance(model, DrawsLazily):
            lazy = functools.partial(model.draw_lazily, hidden)
            return sample_batch_lazily(lazy, key, self.temperature, self.budget, block_size)
        return sample_batch(draw, key, self.temperature, self.budget)

    def _from_logits(self, logits: Float[Array, "vocab"], key: PRNGKeyArray) -> Array:
        """Temperature, then top-k, then top-p, in the order of `transformers`."""
        if self.temperature < _COLDEST:
            return logits.argmax()
        weights = jnp.exp((logits - logits.max()) / self.temperature)
        if self.top_k and self.top_k < len(weights):
            weights = jnp.where(logits >= lax.top_k(logits, self.top_k)[0][-1], weights, 0)
        if self.top_p < 1:
            weights = jnp.where(weights >= _nucleus_floor(weights, self.top_p), weights, 0)
        return _weighted_choice(weights, key)

    def _semantically(
        self, logits: Float[Array, "vocab"], neighbours: Neighbours, key: PRNGKeyArray
    ) -> Sample:
        """Rescores what top-k and top-p keep, unless any of that is not a content token."""
        is_greedy = self.temperature < _COLDEST
        p = jnp.exp((logits - logits.max()) / (1 if is_greedy else self.temperature))
        _, candidates = lax.top_k(logits, min(self.top_k or _SEMANTIC_TOP_K, len(logits)))
        own = p[candidates]
        kept = own >= _nucleus_floor(own, self.top_p) if self.top_p < 1 else own > 0
        falls_back = jnp.any(kept & ~neighbours.is_content[candidates])
        weights = jnp.where(falls_back, own, neighbours.scores(candidates, p)) * kept
        choice = weights.argmax() if is_greedy else jax.random.categorical(key, jnp.log(weights))
        return Sample(candidates[choice][None], jnp.int32(1), falls_back)


def _nucleus_floor(weights: Float[Array, "vocab"], share: float) -> Array:
    """The largest weight such that those at or above it hold `share` of the total.

    Positive floats are ordered as their bits are, so it is found bit by bit, without a sort.
    """
    wanted = share * weights.sum()

    def try_bit(i: Array, floor: Array) -> Array:
        higher = floor | (1 << (29 - i))  # a weight is at most 1, so its top two bits are 0
        kept = jnp.where(weights >= lax.bitcast_convert_type(higher, jnp.float32), weights, 0)
        return jnp.where(kept.sum() >= wanted, higher, floor)

    return lax.bitcast_convert_type(lax.fori_loop(0, 30, try_bit, jnp.int32(0)), jnp.float32)


def _weighted_choice(weights: Float[Array, "vocab"], key: PRNGKeyArray) -> Array:
    """A row of a square table, then a column: 2√V random numbers in place of V."""
    side = math.isqrt(len(weights) - 1) + 1
    table = jnp.pad(weights, (0, side**2 - len(weights))).reshape(side, side)
    noise = jax.random.gumbel(key, (2, side))
    row = jnp.argmax(jnp.log(table.sum(1)) + noise[0])
    return row * side + jnp.argmax(jnp.log(table[row]) + noise[1])
