"""How errors in keys and values reach the output of attention."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from calm_jax.cache import Branches
from calm_jax.cache.formats import LayerFormat
from calm_jax.kernels.paged_attention.pages import paged_length, round_trip


def attention_error(
    queries: Float[Array, "*batch n heads d"],
    keys: Float[Array, "*batch t kv_heads d"],
    values: Float[Array, "*batch t kv_heads d"],
    key_errors: Float[Array, "*batch t kv_heads d"],
    value_errors: Float[Array, "*batch t kv_heads d"],
    *,
    visible: Bool[Array, "n t"] | None = None,
    perturbed: Bool[Array, "n t"] | None = None,
) -> Float[Array, "*batch n heads d"]:
    """The change of attention's output to first order: δo = J_softmax(q·δKᵀ/√d)·V + A·δV.

    A holds the attention weights, and J_softmax(δs) = A ∘ (δs − Σ A·δs). An error that all keys
    share therefore changes nothing, and one that all values share passes through whole:

    >>> q, k, v = jnp.ones((1, 2, 4)), jnp.eye(4)[:, None], jnp.eye(4)[:, None]
    >>> attention_error(q, k, v, jnp.ones_like(k), jnp.full_like(v, 0.5))[0, 0].tolist()
    [0.5, 0.5, 0.5, 0.5]

    Args:
        queries: Each KV head serves as many consecutive query heads.
        keys: Exact.
        values: Exact.
        key_errors: δK.
        value_errors: δV.
        visible: The positions that each query attends to. By default all.
        perturbed: The positions that each query reads with their errors. By default all.
    """
    *batch, heads, size = queries.shape
    grouped = queries.reshape(*batch, keys.shape[-2], heads // keys.shape[-2], size) * size**-0.5
    score = functools.partial(jnp.einsum, "...nhgd,...thd->...hgnt", grouped)
    mix = functools.partial(jnp.einsum, "...hgnt,...thd->...nhgd")
    weights = jax.nn.softmax(score(keys), where=visible)
    affected = weights if perturbed is None else weights * perturbed
    pushes = affected * score(key_errors)
    shifts = pushes - weights * pushes.sum(-1, keepdims=True)
    return (mix(shifts, values) + mix(affected, value_errors)).reshape(queries.shape)


class LayerErrors(NamedTuple):
    """Squared lengths, summed over all queries."""

    output: Array
    from_keys: Array  # to first order
    from_values: Array
    first_order: Array
    measured: Array


@functools.partial(jax.jit, static_argnums=0)
def layer_errors(format: LayerFormat, queries: Array, keys: Array, values: Array) -> LayerErrors:
    """What `format` does to causal attention over [batch, n, heads, d], as generation reads it."""
    n = queries.shape[1]
    perturbed = jnp.arange(n) < paged_length(jnp.arange(1, n + 1)[:, None], format.window)
    dk, dv = round_trip(keys, format.keys) - keys, round_trip(values, format.values) - values
    from_keys, from_values = (
        attention_error(
            queries, keys, values, *errors, visible=jnp.tri(n, dtype=bool), perturbed=perturbed
        )
        for errors in ((dk, 0 * dv), (0 * dk, dv))
    )
    exact, read = (
        Branches(each).append(keys, values).attend(queries) for each in (LayerFormat(), format)
    )
    parts = exact, from_keys, from_values, from_keys + from_values, read - exact
    return LayerErrors(*(jnp.square(part).sum() for part in parts))
