"""Measures each layer's attention error on text, with every layer reading an exact input."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from calm_jax._util.progress import progress
from calm_jax.cache import EXACT, Branches, CacheFormat
from calm_jax.compress.attention_error import LayerErrors, layer_errors
from calm_jax.models.base import LanguageModel, branches, cache_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Probe(Branches):
    """Notes what attention is given, while the model is traced."""

    notes: list[tuple[Array, ...]] = dataclasses.field(
        default_factory=list, metadata={"static": True}
    )

    def attend(self, queries: Array) -> Array:
        self.notes.append(tuple(x.astype(jnp.float32) for x in (queries, *self.keys, *self.values)))
        return super().attend(queries)


@jax.jit
def _attention_inputs(model: LanguageModel, tokens: Array) -> list[tuple[Array, ...]]:
    notes: list[tuple[Array, ...]] = []
    model.extend(tuple(_Probe(notes=notes) for _ in branches(model, EXACT)), tokens[None])
    return notes


def relative_errors(
    model: LanguageModel, windows: Int[np.ndarray, "windows tokens"], kv: CacheFormat, title: str
) -> LayerErrors:
    """Each field is [layers, 1], or [layers, heads] if `kv` has bits for each head.

    It is a share of the squared length of the layer's whole output.
    """
    sums, formats = [], cache_shape(model, kv).layers
    with progress(title, len(windows)) as advance:
        for tokens in windows:
            inputs = _attention_inputs(model, tokens)
            parts = len(formats) // len(inputs)
            split = (zip(*(jnp.split(x, parts, 2) for x in qkv), strict=True) for qkv in inputs)
            pairs = zip(formats, itertools.chain(*split), strict=True)
            sums.append(jax.device_get([layer_errors(format, *qkv) for format, qkv in pairs]))
            advance(1)
    totals = np.array(sums, np.float64).sum(0).T.reshape(-1, len(inputs), parts)
    return LayerErrors(*(totals / totals[0].sum(1, keepdims=True).clip(1e-30)))
