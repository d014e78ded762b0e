"""Draws of the tokens that follow every prefix of a text."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, PRNGKeyArray

from calm_jax.cache import EXACT, CacheFormat
from calm_jax.decode import Sample
from calm_jax.decode.counting import reveal_some
from calm_jax.decode.sampler import Sampler
from calm_jax.eval.brier import ORDERS, scored_tokens
from calm_jax.models.base import DrawsLazily, LanguageModel, branches

# For each window, which bounds the memory of logits and candidates.
_DRAWS_AT_ONCE, _LAZY_DRAWS_AT_ONCE = 256, 1024


def _groups(count: int, draws_each: int, most: int) -> np.ndarray:
    """Positions in rows of equal length. The last row starts over if it needs to."""
    size = -(-count // -(-count * draws_each // most))
    return np.arange(-(-count // size) * size).reshape(-1, size) % count


def _position_keys(key: Array, sample: Array, depth: int, count: int) -> Array:
    return jax.random.split(jax.random.fold_in(key, sample * ORDERS + depth), count)


def continuations(
    model: LanguageModel,
    tokens: Int[Array, "batch n*k"],
    keys: PRNGKeyArray,
    samples: int,
    sampler: Sampler,
    kv: CacheFormat = EXACT,
) -> tuple[Int[Array, "samples batch n scored"], Array]:
    """Independent draws of the `scored_tokens` after each block of `tokens`, given a key per row.

    For K < 4 a draw spans several blocks, and each feeds on the ones drawn before it. The second
    result is the share of each draw's blocks for which the sampler fell back.
    """
    batch, length = tokens.shape
    count = length // model.block_size
    hidden, trunks = model.extend(branches(model, kv), tokens)
    groups = _groups(count, sampler.draws_at_once(model), _DRAWS_AT_ONCE)

    def draw_row(sample: Array, depth: int, states: Array, key: Array) -> Sample:
        own_keys = _position_keys(key, sample, depth, count)
        draw = jax.vmap(functools.partial(sampler, model))
        drawn = lax.map(lambda at: draw(states[at], own_keys[at]), groups)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], drawn)

    def one_sample(sample: Array) -> tuple[Array, Array]:
        states, caches = hidden, trunks
        drawn: list[Sample] = []
        for depth in range(-(-ORDERS // model.block_size)):
            if drawn:
                states, caches = model.extend(caches, drawn[-1].value.reshape(batch, length))
            drawn.append(jax.vmap(functools.partial(draw_row, sample, depth))(states, keys))
        blocks = jnp.concatenate([block.value for block in drawn], -1)
        fell_back = jnp.stack([block.fell_back for block in drawn]).mean(0)
        return blocks[..., : scored_tokens(model.block_size)], fell_back

    return lax.map(one_sample, jnp.arange(samples))


def matching_continuations(
    model: LanguageModel,
    tokens: Int[Array, "batch n*k"],
    targets: Int[Array, "batch n k"],
    keys: PRNGKeyArray,
    samples: int,
    kv: CacheFormat = EXACT,
) -> Int[Array, "samples batch n k"]:
    """`continuations` at temperature 1, for a model that `DrawsLazily` blocks of at least four.

    A block's last four tokens are decoded only while they agree with the target's or with another
    draw's. The later ones mean nothing, and no Brier score depends on them.
    """
    assert isinstance(model, DrawsLazily)
    hidden, _ = model.extend(branches(model, kv), tokens)
    count = hidden.shape[1]

    def draw_group(states: Array, targets: Array, keys: Array) -> Array:
        reveal = model.draw_each_lazily(states, keys)
        last_start = model.block_size - ORDERS
        everyone = jnp.arange(keys.size)
        drawn = [reveal(everyone, start).reshape(keys.shape) for start in range(last_start + 1)]
        agrees = jnp.array(True)
        for position in range(last_start + 1, model.block_size):
            rivals = jnp.concatenate([drawn[-1], targets[None, :, position - 1]])
            agrees &= drawn[-1][:, None] == rivals
            wanted = agrees.sum(1) > 1  # each agrees with itself
            drawn.append(reveal_some(reveal, wanted.ravel(), position).reshape(keys.shape))
        return jnp.stack(drawn, -1).swapaxes(0, 1)

    def draw_row(states: Array, targets: Array, key: Array) -> Array:
        own_keys = jax.vmap(lambda s: _position_keys(key, s, 0, count))(jnp.arange(samples))
        groups = _groups(count, samples, _LAZY_DRAWS_AT_ONCE)
        drawn = lax.map(lambda at: draw_group(states[at], targets[at], own_keys[:, at]), groups)
        return lax.collapse(drawn, 0, 2)[:count].swapaxes(0, 1)

    return jax.vmap(draw_row, out_axes=1)(hidden, targets, keys)
