"""The generation loop, as pure functions of a model, token arrays and keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from calm_jax.cache import ExactCache
from calm_jax.core.sharding import constrain, split_batch
from calm_jax.models import LanguageModel


class Prompts(NamedTuple):
    whole: Int[Array, "batch n*k"]  # the finished blocks, then anything
    blocks: Int[Array, "batch"]  # how many are finished, at least 1
    unfinished: Int[Array, "batch k"]  # the tokens after them, then −1
    keys: PRNGKeyArray  # one for each sequence, so that none depends on its neighbours


class State(NamedTuple):
    caches: tuple[ExactCache, ...]  # everything but the newest block
    blocks: Int[Array, "batch capacity k"]
    drawn: Int[Array, ""]  # how many of them are filled
    ended: Bool[Array, "batch"]
    keys: PRNGKeyArray


def _draw(model: LanguageModel, hidden: Array, keys: Array, step: Array | int, n: int) -> Array:
    """[batch, n, k] draws for the `step`-th new block."""
    return jax.vmap(lambda h, key: model.draw(h, jax.random.fold_in(key, step), n))(hidden, keys)


def prefill(
    model: LanguageModel, prompts: Prompts, *, new_blocks: int, candidates: int, eos: int
) -> State:
    """Reads the prompts and draws the first of `new_blocks` blocks.

    An unfinished block is completed from the first of `candidates` draws that agrees longest with
    its known tokens. Pass 0 if no prompt has one.
    """
    batch, length = prompts.whole.shape
    empty = model.empty_caches(batch, length // model.block_size + new_blocks - 1)
    hidden, caches = model.extend(empty, split_batch(prompts.whole))
    hidden = hidden[jnp.arange(batch), prompts.blocks - 1]
    block = _draw(model, hidden, prompts.keys, 0, 1)[:, 0]
    known = prompts.unfinished >= 0
    if candidates:
        drawn = _draw(model, hidden, prompts.keys, 0, candidates)
        agreement = jnp.cumprod(drawn == prompts.unfinished[:, None], -1).sum(-1)
        best = drawn[jnp.arange(batch), agreement.argmax(-1)]
        block = jnp.where(known, prompts.unfinished, jnp.where(known[:, :1], best, block))
    return State(
        caches=tuple(cache.truncate(prompts.blocks) for cache in caches),
        blocks=jnp.zeros((batch, new_blocks, model.block_size), jnp.int32).at[:, 0].set(block),
        drawn=jnp.int32(1),
        ended=jnp.any((block == eos) & ~known, -1),
        keys=prompts.keys,
    )


def decode(model: LanguageModel, state: State, until: Array | int, *, eos: int) -> State:
    """Draws until there are `until` blocks, or every sequence has drawn `eos`."""

    def step(state: State) -> State:
        hidden, caches = model.extend(state.caches, state.blocks[:, state.drawn - 1])
        block = _draw(model, hidden[:, 0], state.keys, state.drawn, 1)[:, 0]
        blocks = state.blocks.at[:, state.drawn].set(block)
        ended = state.ended | jnp.any(block == eos, -1)
        return State(caches, blocks, state.drawn + 1, ended, state.keys)

    state = lax.while_loop(lambda state: (state.drawn < until) & ~state.ended.all(), step, state)
    return state._replace(blocks=constrain(state.blocks), ended=constrain(state.ended))
