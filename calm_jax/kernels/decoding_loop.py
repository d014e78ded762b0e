"""Whether a loop that decodes runs as one CUDA graph."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from calm_jax.kernels import trials
from calm_jax.kernels.dispatch import Operation
from calm_jax.kernels.paged_attention.api import PAGED_ATTENTION, paged_attention
from calm_jax.kernels.paged_attention.pages import PAGE, Codec, Pages


def _trial(dtype: str) -> trials.Job:
    """Products, writes and attention, in nested loops whose lengths the compiler does not know."""
    turns, width, head_size = PAGE, trials.size(64, 1024), 64
    kernel = PAGED_ATTENTION.best(dtype=dtype, head_size=head_size)

    def attend(x: Array, states: Array, count: Array) -> Array:
        page = Pages.encode(states.reshape(1, PAGE, -1, head_size), Codec())
        queries, table = x.reshape(1, -1, head_size), jnp.zeros((1, 1), jnp.int32)
        mixed = paged_attention(queries, page, page, table, count[None], implementation=kernel)
        return mixed.reshape(x.shape)

    def run(_: str, x: Array, matrix: Array, steps: Array) -> Array:
        def turn(step: Array, states: Array) -> Array:
            def layer(_: Array, state: Array) -> Array:
                return jnp.tanh(x + state @ matrix)

            seen = states[step - 1] + attend(x, states, step)
            return states.at[step].set(lax.fori_loop(0, step % 3 + 1, layer, seen))

        return lax.fori_loop(0, steps, turn, jnp.zeros((turns, *x.shape), dtype))

    matrix = trials.normal(1, (width, width), dtype) / (2 * width**0.5)
    return run, (trials.normal(0, (1, width), dtype), matrix, jnp.int32(turns - 1))


DECODING_LOOP = Operation("decoding_loop", ("xla", "graph"), _trial)
