"""The generation loop, as pure functions of a model, token arrays and keys."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from calm_jax.cache import ExactCache
from calm_jax.core.sharding import constrain, split_batch
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.temperature import Sample
from calm_jax.models import LanguageModel


class Prompts(NamedTuple):
    tokens: Int[Array, "batch n*k"]  # whole blocks, then anything
    blocks: Int[Array, "batch"]  # how many there are, at least 1
    keys: PRNGKeyArray  # one for each sequence, so that none depends on its neighbours


class Rules(NamedTuple):
    """What a compiled loop is specific to."""

    sampler: Sampler
    stops: tuple[int, ...]  # tokens that end a sequence


class State(NamedTuple):
    caches: tuple[ExactCache, ...]  # everything but the newest block
    samples: Sample  # each with the leading axes [batch, capacity]
    drawn: Int[Array, ""]  # how many of them are filled
    ended: Bool[Array, "batch"]
    keys: PRNGKeyArray


def _draw(
    model: LanguageModel, state: State, hidden: Float[Array, "batch width"], rules: Rules
) -> State:
    def one(hidden: Array, key: Array) -> Sample:
        return rules.sampler(model, hidden, jax.random.fold_in(key, state.drawn))

    new = jax.vmap(one)(hidden, state.keys)
    return state._replace(
        samples=jax.tree.map(lambda all_, x: all_.at[:, state.drawn].set(x), state.samples, new),
        drawn=state.drawn + 1,
        ended=state.ended | jnp.isin(new.value, jnp.array(rules.stops)).any(-1),
    )


def prefill(model: LanguageModel, prompts: Prompts, *, new_blocks: int, rules: Rules) -> State:
    """Reads the prompts and draws the first of `new_blocks` blocks."""
    batch, length = prompts.tokens.shape
    empty = model.empty_caches(batch, length // model.block_size + new_blocks - 1)
    hidden, caches = model.extend(empty, split_batch(prompts.tokens))
    zeros = jnp.zeros((batch, new_blocks), jnp.int32)
    state = State(
        caches=tuple(cache.truncate(prompts.blocks) for cache in caches),
        samples=Sample(jnp.stack([zeros] * model.block_size, -1), zeros, zeros.astype(bool)),
        drawn=jnp.int32(0),
        ended=jnp.zeros(batch, bool),
        keys=prompts.keys,
    )
    return _draw(model, state, hidden[jnp.arange(batch), prompts.blocks - 1], rules)


def decode(
    model: LanguageModel, state: State, until: Array | int, stopped: Array, *, rules: Rules
) -> State:
    """Draws until there are `until` blocks, or every sequence has ended or is `stopped`."""

    def step(state: State) -> State:
        hidden, caches = model.extend(state.caches, state.samples.value[:, state.drawn - 1])
        return _draw(model, state._replace(caches=caches), hidden[:, 0], rules)

    state = lax.while_loop(
        lambda state: (state.drawn < until) & ~(state.ended | stopped).all(), step, state
    )
    return state._replace(samples=jax.tree.map(constrain, state.samples))
