"""Starting a CALM model or a block decoder from a token model."""

import re
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from calm_jax.core.trees import named_arrays, with_arrays
from calm_jax.models.block import BlockTransformer
from calm_jax.models.calm import Calm
from calm_jax.models.transformer import Transformer

ByBlocks = TypeVar("ByBlocks", bound=BlockTransformer | Calm)

_FADING = 0.25  # a token's share of its block's input, against that of the next token


def with_token_model(model: ByBlocks, token_model: Transformer) -> ByBlocks:
    """`model` with the backbone and the tables of `token_model`, and its own head or decoder."""
    ours, theirs = named_arrays(model), named_arrays(token_model)
    taken = {name: array for name, array in theirs.items() if name.startswith("backbone.")}
    table, rows = theirs["embedding.weight"], model.config.vocab_size
    if "embedding.weight" in ours:
        taken["embedding.weight"] = _with_rows(table, rows)
        taken |= _averaging_compressor(table, model.block_size)
    if "output.weight" in ours and ours["output.weight"].shape[1] == table.shape[1]:
        taken["output.weight"] = _with_rows(theirs.get("output.weight", table), rows)
    if isinstance(model, BlockTransformer):
        taken |= _passing_decoder(ours, theirs["backbone.norm.scale"])
    return with_arrays(model, ours | taken)


def _passing_decoder(arrays: dict[str, Array], scale: Float[Array, "width"]) -> dict[str, Array]:
    """Weights with which the decoder passes on the backbone's state, at about its own length."""
    adding = re.compile(r"decoder\.(recent|layers\.\d+\.mlp\.down)\.weight")
    silent = {name: jnp.zeros_like(x) for name, x in arrays.items() if adding.fullmatch(name)}
    length = jnp.sqrt(jnp.mean(scale**2))
    return silent | {"decoder.norm.scale": jnp.full_like(arrays["decoder.norm.scale"], length)}


def _with_rows(table: Float[Array, "vocab width"], rows: int) -> Float[Array, "rows width"]:
    """Blocks need a row for padding, which a token model may lack."""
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
