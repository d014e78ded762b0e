"""Draws from P(x)^(1/T) / Z, given nothing but draws from P."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Int, PRNGKeyArray, Shaped

from calm_jax.errors import InputError
from calm_jax.models.base import Reveal

Draw = Callable[[PRNGKeyArray, int], Shaped[Array, "n *outcome"]]

MAX_DRAWS = 2**20

_TILE = 32  # candidates decoded at a time, enough to pay for reading the vocabulary's matrix


class Sample(NamedTuple):
    """An outcome, and what it cost.

    Attributes:
        draws: How many draws from P the rule looked at.
        fell_back: Whether the draws matched too rarely for the rule, so that a weaker one chose.
    """

    value: Shaped[Array, "*outcome"]
    draws: Int[Array, ""]
    fell_back: Bool[Array, ""]


def order(temperature: float) -> float:
    """1/T, which is whole if only rounding keeps it from being so."""
    if not 0 <= temperature <= 1:
        raise InputError(
            f"The temperature {temperature} is not between 0 and 1. Without likelihoods, repeated "
            "draws can sharpen a distribution but not flatten it."
        )
    if temperature * MAX_DRAWS <= 1:
        return MAX_DRAWS + 1  # more matches than there can be
    nearest = round(1 / temperature)
    return nearest if math.isclose(1 / temperature, nearest, rel_tol=1e-6) else 1 / temperature


def _require_budget(draws: int) -> None:
    if not 1 <= draws <= MAX_DRAWS:
        raise InputError(f"A sampler takes between 1 and {MAX_DRAWS:,} draws, not {draws}.")


def _counts(outcomes: Shaped[Array, "n *outcome"], valid: Bool[Array, "n"]) -> Int[Array, "n"]:
    """How many valid outcomes equal each one, or 0 if it is not valid itself."""
    count = len(outcomes)
    columns = [valid, *outcomes.reshape(count, -1).T]
    *columns, places = lax.sort([*columns, jnp.arange(count)], num_keys=len(columns))
    changes = jnp.stack([column[1:] != column[:-1] for column in columns]).any(0)
    groups = jnp.cumsum(jnp.append(0, changes))
    sizes = jnp.bincount(groups, length=count)[groups]
    return jnp.zeros(count, jnp.int32).at[places].set(sizes) * valid


def _pick(counts: Int[Array, "n"], key: PRNGKeyArray, temperature: float) -> tuple[Array, Array]:
    """The batch rule: the index of a draw, and whether the order had to be lowered."""
    power, c = order(temperature), counts.astype(jnp.float32)
    qualifies = counts >= math.ceil(power)
    # An outcome's weight, Γ(c + 1) / Γ(c + 1 − 1/T), is shared among its c draws.
    log_weights = jnp.where(qualifies, gammaln(c) - gammaln(c + 1 - power), -jnp.inf)
    # The first lower order that any outcome meets is the top count.
    lowered = jnp.where(counts == counts.max(), 0.0, -jnp.inf)
    index = jax.random.categorical(key, jnp.where(qualifies.any(), log_weights, lowered))
    return index, (counts.max() == 1) if temperature == 0 else ~qualifies.any()


def sample_batch(
    draw: Draw, key: PRNGKeyArray, temperature: float, candidates: int = 200
) -> Sample:
    """Draws N `candidates`, and weighs an outcome seen c ≥ ⌈1/T⌉ times by Γ(c+1) / Γ(c+1−1/T).

    The cost is fixed, and the bias vanishes as N grows. If no outcome qualifies, it falls back on
    one of the most frequent. T = 0 asks for that, and falls back only if no two draws match.

    >>> coin = lambda key, n: jax.random.bernoulli(key, 0.8, (n,))
    >>> bool(sample_batch(coin, jax.random.key(0), temperature=0).value)
    True

    Args:
        draw: `draw(key, n)` gives n independent outcomes along its first axis. JAX must be able
            to trace it.
    """
    _require_budget(candidates)
    draw_key, pick_key = jax.random.split(key)
    outcomes = jnp.asarray(draw(draw_key, candidates))
    index, fell_back = _pick(_counts(outcomes, jnp.ones(candidates, bool)), pick_key, temperature)
    return Sample(outcomes[index], jnp.int32(candidates), fell_back)


def reveal_some(reveal: Reveal, wanted: Bool[Array, "n"], position: Array | int) -> Int[Array, "n"]:
    """The tokens of the `wanted` rows, a tile at a time. The others' mean nothing."""
    tile, wanted_first = min(_TILE, len(wanted)), jnp.argsort(~wanted)

    def decode(number: Array, tokens: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(wanted_first, number * tile, tile)
        return tokens.at[rows].set(reveal(rows, position))

    return lax.fori_loop(0, -(-wanted.sum() // tile), decode, jnp.zeros(len(wanted), jnp.int32))


def sample_batch_lazily(
    draw: Callable[[PRNGKeyArray, int], Reveal],
    key: PRNGKeyArray,
    temperature: float,
    candidates: int,
    block_size: int,
) -> Sample:
    """`sample_batch` on blocks, decoding a candidate only while another agrees with it."""
    draw_key, pick_key = jax.random.split(key)
    reveal = draw(draw_key, candidates)

    def narrow(position: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        tokens, counts = state
        tokens = tokens.at[:, position].set(reveal_some(reveal, counts > 1, position))
        return tokens, jnp.maximum(_counts(tokens, counts > 1), 1)

    everyone = jnp.arange(candidates)
    tokens = jnp.zeros((candidates, block_size), jnp.int32).at[:, 0].set(reveal(everyone, 0))
    start = tokens, _counts(tokens[:, 0], everyone >= 0)
    _, counts = lax.fori_loop(1, block_size, narrow, start)
    index, fell_back = _pick(counts, pick_key, temperature)
    block = jax.vmap(reveal, (None, 0))(index[None], jnp.arange(block_size))[:, 0]
    return Sample(block, jnp.int32(candidates), fell_back)


class _Trial(NamedTuple):
    """The exact sampler between two draws."""

    draws: Array  # in all trials so far
    stage: Array  # draws in this trial
    first: Array  # this trial's first outcome
    unanimous: Array
    accepted: Array


def _advance(trial: _Trial, outcome: Array, coin: Array, power: float) -> _Trial:
    whole, fraction = divmod(power, 1)
    stage = trial.stage + 1
    first = jnp.where(stage == 1, outcome, trial.first)
    matches = jnp.all(outcome == first)
    unanimous = matches & ((stage == 1) | trial.unanimous)
    if fraction:
        accepted = (stage > whole) & matches
        gives_up = (stage > whole) & (coin * (stage - whole) < fraction)
    else:
        accepted, gives_up = (stage == whole) & unanimous, jnp.bool(False)
    restarts = gives_up | ((stage == whole) & ~unanimous)
    return _Trial(trial.draws + 1, jnp.where(restarts, 0, stage), first, unanimous, accepted)


def sample_exact(
    draw: Draw, key: PRNGKeyArray, temperature: float, max_draws: int = 4096, *, chunk: int = 1
) -> Sample:
    """Rejection sampling, which is exact for any T in (0, 1] unless its budget runs out.

    With 1/T = n + a, a trial needs n equal draws x. If a > 0, the i-th further draw accepts x if it
    matches, and otherwise ends the trial with probability a/i. On average that takes
    (n + [a > 0] Σ P(x)^(1/T − 1)) / Σ P(x)^(1/T) draws. After `max_draws`, it falls back on
    `sample_batch`'s rule over all of them.

    >>> die = lambda key, n: jax.random.randint(key, (n,), 0, 10**9)
    >>> sample = sample_exact(die, jax.random.key(0), temperature=0.5, max_draws=100)
    >>> int(sample.draws), bool(sample.fell_back)
    (100, True)

    Args:
        draw: As for `sample_batch`.
        chunk: How many outcomes to ask of `draw` at a time. Those left over do not count as draws.
    """
    _require_budget(max_draws)
    _require_budget(chunk)
    if temperature == 0:
        raise InputError("The exact sampler needs a temperature above 0. Use the batch sampler.")
    power, chunk = order(temperature), min(chunk, max_draws)
    loop_key, pick_key = jax.random.split(key)
    like = jax.eval_shape(lambda key: draw(key, chunk), key)

    def is_open(trial: _Trial) -> Array:
        return ~trial.accepted & (trial.draws < max_draws)

    def examine(trial: _Trial, inputs: tuple[Array, Array]) -> tuple[_Trial, None]:
        after = _advance(trial, *inputs, power)
        return jax.tree.map(
            lambda new, old: jnp.where(is_open(trial), new, old), after, trial
        ), None

    def next_chunk(state: tuple[_Trial, Array]) -> tuple[_Trial, Array]:
        trial, seen = state
        draw_key, coin_key = jax.random.split(jax.random.fold_in(loop_key, trial.draws))
        outcomes = jnp.asarray(draw(draw_key, chunk))
        seen = lax.dynamic_update_slice_in_dim(seen, outcomes, trial.draws, 0)
        return lax.scan(examine, trial, (outcomes, jax.random.uniform(coin_key, (chunk,))))[0], seen

    seen = jnp.zeros((max_draws + chunk - 1, *like.shape[1:]), like.dtype)
    start = _Trial(jnp.int32(0), jnp.int32(0), seen[0], jnp.bool(True), jnp.bool(False))
    trial, seen = lax.while_loop(lambda state: is_open(state[0]), next_chunk, (start, seen))
    index, _ = _pick(_counts(seen[:max_draws], jnp.ones(max_draws, bool)), pick_key, temperature)
    return Sample(jnp.where(trial.accepted, trial.first, seen[index]), trial.draws, ~trial.accepted)
