"""Shares a budget of bits among the layers' keys and values, under the error model Σ c·4⁻ᵇ."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path
from calm_jax._util.results import Result, result
from calm_jax.cache import CacheFormat
from calm_jax.cache.formats import LayerBits
from calm_jax.cache.size import Prompt, parse_bytes, room_for, show_bytes
from calm_jax.compress.probe import relative_errors
from calm_jax.errors import InputError
from calm_jax.kernels.paged_attention.pages import BITS
from calm_jax.layers.attention import Attention
from calm_jax.models import BlockTransformer, Calm, Transformer
from calm_jax.models.base import cache_shape

Coefficients = Float[np.ndarray, "layers parts 2"]  # of keys and values. A part is a head, or all.

_NEXT = dict(itertools.pairwise(BITS))
_KEY_FAVOUR = 8.0  # gives K4V2 at three bits a number, and K4V4 at four
_PROBE_BITS = 4


def spend(coefficients: Coefficients, total: int) -> Int[np.ndarray, "layers parts 2"]:
    """From two bits everywhere, takes the best upgrade for each bit until none fits in `total`."""
    weights, bits = coefficients.ravel(), [min(BITS)] * coefficients.size

    def gain(i: int) -> float:
        return weights[i] * (4.0 ** -bits[i] - 4.0 ** -_NEXT[bits[i]]) / (_NEXT[bits[i]] - bits[i])

    while True:
        spare = total - sum(bits)
        affordable = [i for i, b in enumerate(bits) if b in _NEXT and _NEXT[b] - b <= spare]
        if not affordable:
            return np.reshape(bits, coefficients.shape)
        best = max(affordable, key=gain)
        bits[best] = _NEXT[bits[best]]


@dataclasses.dataclass
class Allocator:
    model: BlockTransformer | Calm | Transformer
    like: CacheFormat  # gives the layout and the window
    length: int  # tokens, of the sequence whose bytes are counted
    windows: Int[np.ndarray, "windows tokens"] | None = None  # of calibration text
    by_head: bool = False

    def __post_init__(self) -> None:
        if self.length > self.model.context:
            raise InputError(f"`length` is at most the model's context of {self.model.context:,}.")
        least = (self.like.exact_positions + 2) * self.model.block_size
        if self.windows is not None and self.windows.shape[1] < least:
            raise InputError(
                f"This cache shows no error in fewer than {least} tokens, and a calibration window "
                f"has {self.windows.shape[1]}. It is capped by `window`, by the length of the text "
                "and by the window that the model trained on."
            )

    @property
    def layers(self) -> int:
        return self.model.config.backbone.layers

    @property
    def parts(self) -> int:
        return self.model.config.backbone.num_kv_heads if self.by_head else 1

    def format(self, bits: ArrayLike) -> CacheFormat:
        """From one pair for all, or from all pairs."""
        bits = np.broadcast_to(bits, (self.layers, self.parts, 2))
        return dataclasses.replace(self.like, bits=(bits if self.by_head else bits[:, 0]).tolist())

    def nbytes(self, kv: CacheFormat) -> int:
        positions = -(-self.length // self.model.block_size)
        shape = cache_shape(self.model, kv)
        return shape.nbytes(room_for([Prompt(0, 1)], positions, 1, shape.ring))

    def total_bits(self, budget: str) -> int:
        """Summed over all keys and values, from mean bits, a format to equal, or a size."""
        count, budget = 2 * self.layers * self.parts, budget.strip()
        least, step = (self.nbytes(self.format([b, b])) for b in BITS[:2])
        if re.fullmatch(r"\d{1,9}(\.\d{1,9})?", budget):
            if not min(BITS) <= float(budget) <= max(BITS):
                raise InputError(
                    f"`budget` {budget} is read as bits a number, which run from 2 to 8. "
                    "A size has a unit, as in 64MiB."
                )
            return int(float(budget) * count + 1e-6)
        if budget[:1].lower() == "k":
            equal = CacheFormat.parse(budget)
            if equal != dataclasses.replace(self.like, bits=equal.bits):
                raise InputError(
                    f"`budget` {budget} has another layout or exact window than `layout` and "
                    "`exact_window` give. Make them agree, or give the budget in bits."
                )
            formats = cache_shape(self.model, equal).layers
            bits = sum((one.keys.bits or 0) + (one.values.bits or 0) for one in formats)
            return bits * count // (2 * len(formats))
        size = parse_bytes(budget, "`budget`")
        if size < least:
            raise InputError(
                f"{self.length:,} tokens need {least:,} bytes ({show_bytes(least)}) at two bits, "
                f"and `budget` is {size:,}. Raise it, or lower `length`."
            )
        if step == least:  # the exact window holds it all
            return max(BITS) * count
        return min(BITS) * count + (size - least) * count // (step - least)

    def fixed(self) -> Coefficients:
        return np.tile([_KEY_FAVOUR, 1], (self.layers, self.parts, 1))

    def swapped(self) -> Coefficients:
        return self.fixed()[..., ::-1]

    def norm(self) -> Coefficients:
        nodes = jax.tree.leaves(self.model.backbone, lambda node: isinstance(node, Attention))
        attentions = [node for node in nodes if isinstance(node, Attention)]
        matrices = (x.weight.materialize() for a in attentions for x in (a.keys, a.values))
        norms = [np.square(np.float64(m)).sum(0).reshape(self.parts, -1).sum(1) for m in matrices]
        return np.reshape(norms, (-1, 2, self.parts)).swapaxes(1, 2)

    @functools.cached_property
    def sensitivity(self) -> Coefficients:
        if self.windows is None:
            raise InputError(
                "Allocating by sensitivity needs text: give `calibration` INPUT, or choose "
                "`method` fixed, swapped or norm."
            )
        probe = self.format([_PROBE_BITS] * 2)
        errors = relative_errors(self.model, self.windows, probe, "Measuring sensitivity")
        return np.stack([errors.from_keys, errors.from_values], 2) * 4**_PROBE_BITS

    def allocate(self, method: str, budget: str) -> CacheFormat:
        total = self.total_bits(budget)
        return self.format(spend(_METHODS[method](self), total))

    def errors(self, kv: CacheFormat) -> dict[str, list[float]]:
        """Each layer's ‖δo‖² / ‖o‖², three ways. There are none without calibration text."""
        if self.windows is None:
            return {}
        found = relative_errors(self.model, self.windows, kv, "Measuring the error")
        bits = np.reshape(kv.bits, self.sensitivity.shape)
        return {
            "predicted": (self.sensitivity * 4.0**-bits).sum((1, 2)).tolist(),
            "first_order": found.first_order.sum(1).tolist(),
            "measured": found.measured.sum(1).tolist(),
        }


_METHODS: dict[str, Callable[[Allocator], Coefficients]] = {
    "fixed": Allocator.fixed,
    "swapped": Allocator.swapped,
    "norm": Allocator.norm,
    "sensitivity": lambda allocator: allocator.sensitivity,
}


@result
class Allocation(Result):
    """The bits that `allocate_bits` chose."""

    path: str
    plot: str | None
    method: str
    bits: tuple[LayerBits, ...]
    mean_bits: float
    length: int
    cache_bytes: int  # for one sequence of that length
    errors: dict[str, list[float]]


def plot_allocation(path: Path, kv: CacheFormat, errors: dict[str, list[float]]) -> None:
    styles = {
        "predicted": ("predicted, c·4⁻ᵇ", "s--"),
        "first_order": ("predicted, first order", "x:"),
        "measured": ("measured", "o-"),
    }
    with figure(path, panels=2 if errors else 1) as axes:
        bits = np.reshape(kv.bits, (-1, 2)).T
        share = len(kv.bits) / bits.shape[1]  # of its layer's width, for each head
        places = (np.arange(bits.shape[1]) + 0.5) * share - 0.5
        for shift, name, heights in zip((-0.2, 0.2), ("keys", "values"), bits, strict=True):
            axes[0].bar(places + shift * share, heights, 0.4 * share, label=name)
        axes[0].set(ylabel="Bits", yticks=BITS, ylim=(0, 1.2 * bits.max()))
        for name, by_layer in errors.items():
            label, style = styles[name]
            axes[1].plot(by_layer, style, label=label, markersize=4)
        if errors:
            axes[1].set(ylabel="Attention error, ‖δo‖² / ‖o‖²", ylim=(0, None))
        for panel in axes:
            panel.set(xlabel="Layer")
            panel.locator_params("x", integer=True)
            panel.legend(fontsize="small", ncols=2 if panel is axes[0] else 1)
