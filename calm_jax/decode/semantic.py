"""Semantic Sampling (arXiv:2603.14579): a token also gets the probability of tokens like it."""

import copy
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

_ROWS_AT_ONCE = 256  # of the vocabulary's table of cosines


class Neighbours(NamedTuple):
    """Each token's nearest content tokens by the cosine of their embeddings, itself first."""

    ids: Int[Array, "vocab n"]
    weights: Float[Array, "vocab n"]  # max(0, cosine)
    is_content: Bool[Array, "vocab"]

    def scores(self, candidates: Int[Array, "m"], p: Float[Array, "vocab"]) -> Float[Array, "m"]:
        """score(c) = Σ max(0, cos(c, n)) p(n), over the neighbours n of c."""
        return jnp.sum(self.weights[candidates] * p[self.ids[candidates]], axis=-1)


@functools.partial(jax.jit, static_argnames="count")
def find_neighbours(
    embeddings: Float[Array, "vocab width"], is_content: Bool[Array, "vocab"], count: int
) -> Neighbours:
    vectors, tokens = embeddings.astype(jnp.float32), jnp.arange(len(embeddings))
    vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)

    def nearest(token: Array) -> tuple[Array, Array]:
        cosines = jnp.where(is_content, jnp.dot(vectors, vectors[token], precision="highest"), -1)
        # Above any cosine, so that a token with the same embedding cannot displace it.
        return lax.top_k(jnp.where(tokens == token, 2, cosines), min(count, len(tokens)))

    cosines, ids = lax.map(nearest, tokens, batch_size=_ROWS_AT_ONCE)
    return Neighbours(ids, cosines.clip(0, 1), is_content)


def scattered(neighbours: Neighbours) -> Neighbours:
    """The control: the same weights, on other content tokens that are drawn once at random."""
    ids, content = np.array(neighbours.ids), np.flatnonzero(neighbours.is_content)
    own = np.searchsorted(content, ids[:, :1])
    steps = np.random.default_rng(0).integers(1, max(len(content), 2), ids[:, 1:].shape)
    ids[:, 1:] = content[(own + steps) % len(content)]
    return neighbours._replace(ids=jnp.asarray(ids))


def with_neighbours(model: Any, content: list[int], count: int, at_random: bool = False) -> Any:
    """A token model that carries its `neighbours`, so that they reach a compiled sampler."""
    embeddings = model.embedding.weight.materialize()
    is_content = np.isin(np.arange(len(embeddings)), content)
    model, nearest = copy.copy(model), find_neighbours(embeddings, is_content, count)
    model.neighbours = nnx.data(scattered(nearest) if at_random else nearest)
    return model
