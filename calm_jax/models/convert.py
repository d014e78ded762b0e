"""Starting a CALM model from a token model."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from calm_jax.core.trees import named_arrays, with_arrays
from calm_jax.models.calm import Calm
from calm_jax.models.transformer import Transformer

_FADING = 0.25  # a token's share of its block's input, against that of the next token


def with_token_model(calm: Calm, token_model: Transformer) -> Calm:
    """`calm` with the backbone and the tables of `token_model`, and its own head."""
    ours, theirs = named_arrays(calm), named_arrays(token_model)
    taken = {name: array for name, array in theirs.items() if name.startswith("backbone.")}
    if calm.config.input != "continuous":
        table, rows = theirs["embedding.weight"], calm.config.vocab_size
        taken["embedding.weight"] = _with_rows(table, rows)
        taken |= _averaging_compressor(table, calm.block_size)
        if calm.config.has_output:
            taken["output.weight"] = _with_rows(theirs.get("output.weight", table), rows)
    return with_arrays(calm, ours | taken)


def _with_rows(table: Float[Array, "vocab width"], rows: int) -> Float[Array, "rows width"]:
    """CALM needs a row for padding, which a token model may lack."""
    return jnp.pad(table[:rows], [(0, max(rows - len(table), 0)), (0, 0)], mode="mean")


def _averaging_compressor(table: Float[Array, "vocab width"], size: int) -> dict[str, Array]:
    """Weights with which a block reads as a mean of its embeddings, and mostly as the last.

    The MLP is then linear, because silu(x) − silu(−x) = x.
    """
    same, spread = jnp.eye(table.shape[1]), table.std(-1).mean()
    mean = jnp.kron(_FADING ** np.arange(size)[::-1, None], same)
    return {
        "compressor.up.weight": jnp.concatenate([mean, -mean], 1),
        "compressor.down.weight": jnp.concatenate([same, -same]),
        "compressor.norm.scale": jnp.full(len(same), spread),
    }
