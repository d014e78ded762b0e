"""A head together with the block's first token: p(z | h) = Σₜ p(t | h) p(z | h, t).

A softmax learns which of many tokens comes next much faster than a small head does. The token only
conditions the head, and all K tokens are still decoded from the latent.
"""

from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from calm_jax.core.types import Posterior
from calm_jax.heads.base import Head
from calm_jax.kernels.vocabulary import Prediction
from calm_jax.layers.linear import Embedding
from calm_jax.layers.norms import standardize


class Upcoming(NamedTuple):
    """The block after each position."""

    tokens: Int[Array, "*positions k"]
    target: Posterior | Int[Array, "*positions k"]  # what the head's `loss` takes


class Terms(NamedTuple):
    """The parts of a loss. A `Prediction` lets the trainer compute each logit only once."""

    head: Float[Array, "*positions"] | Prediction  # the latter as [*positions, samples, tokens]
    first: Prediction | None  # of the first token, if the head scores it
    metrics: dict[str, Array]


@runtime_checkable
class Predictor(Protocol):
    """All that `Calm` asks of its head. `as_predictor` gives these methods to one without them."""

    def state(
        self, hidden: Float[Array, "*positions width"], blocks: Int[Array, "*positions k"]
    ) -> Float[Array, "*positions state"]:
        """What the other methods read, from the backbone's state and the block it has just read."""

    def terms(
        self, state: Array, upcoming: Upcoming, key: PRNGKeyArray, rows: Array | None, remat: bool
    ) -> Terms: ...

    def sample(self, state: Array, key: PRNGKeyArray, n: int) -> Float[Array, "n *positions l"]: ...

    def first_logits(self, state: Array) -> Float[Array, "*positions vocab"]: ...

    def sample_after(
        self, state: Array, first: Int[Array, "*positions"], key: PRNGKeyArray, n: int
    ) -> Float[Array, "n *positions l"]:
        """`n` independent latents of blocks that begin with `first`."""


def as_predictor(head: Head, table: Embedding | None) -> Predictor:
    """`table` draws the first token, in a model that draws it first. The result is a pytree."""
    return head if isinstance(head, Predictor) else _Mixture(head, table)


class _Mixture(NamedTuple):
    head: Head
    table: Embedding | None

    def _given(self, state: Array, first: Array) -> Array:
        """What the head reads when it is told how each block begins."""
        if self.table is None:
            return state
        return state + standardize(self.table(first)).astype(state.dtype)

    def state(self, hidden: Array, blocks: Array) -> Array:
        return hidden

    def terms(
        self, state: Array, upcoming: Upcoming, key: PRNGKeyArray, rows: Array | None, remat: bool
    ) -> Terms:
        arguments = self._given(state, upcoming.tokens[..., 0]), upcoming.target, key
        if hasattr(self.head, "loss_and_metrics"):
            losses, metrics = self.head.loss_and_metrics(*arguments, rows=rows, remat=remat)
            return Terms(losses, None, metrics)
        return Terms(self.head.loss(*arguments, rows=rows, remat=remat), None, {})

    def sample(self, state: Array, key: PRNGKeyArray, n: int) -> Array:
        if self.table is None:
            return self.head.sample(state, key, n)
        token_key, head_key = jax.random.split(key)
        shape = n, *state.shape[:-1]
        firsts = jax.random.categorical(token_key, self.first_logits(state), shape=shape)
        return self.sample_after(state, firsts, head_key, 1)[0]

    def first_logits(self, state: Array) -> Array:
        assert self.table is not None, "only a model with first_token has these"
        return self.table.weight.matmul(state, transposed=True).astype(jnp.float32)

    def sample_after(self, state: Array, first: Array, key: PRNGKeyArray, n: int) -> Array:
        return self.head.sample(self._given(state, first), key, n)
