"""What calibration learns about the inputs of a matrix, and how it listens for them."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from calm_jax.core.trees import name_of
from calm_jax.weights import Dense


class Moments(NamedTuple):
    """Sums over the inputs x. No method depends on how many there were."""

    gram: Float[np.ndarray, "inputs inputs"]  # of xxᵀ
    magnitudes: Float[np.ndarray, "inputs"]  # of |x|


def squared_output(matrix: Array, gram: ArrayLike) -> Array:
    """Σ |x @ matrix|² over the inputs that `gram` sums."""
    return jnp.sum(matrix * jnp.dot(gram, matrix, precision="highest"))


class Recorder:
    """Adds up the `moments` of what reaches some matrices, through any code and any loop.

    The sums are JAX references. A callback would wait for ever where XLA has a single thread.
    """

    def __init__(self) -> None:
        self._taps: dict[str, _Tap] = {}

    def tapped(self, module: PyTree, names: Collection[str]) -> PyTree:
        """`module`, with the `Dense` weights of these names reporting here."""

        def tap(path: jax.tree_util.KeyPath, node: Dense) -> Dense | _Tap:
            name = name_of(path)
            if name not in names:
                return node
            inputs = len(node.materialize())
            sums = (jax.new_ref(jnp.zeros(shape)) for shape in [(inputs, inputs), inputs, ()])
            self._taps[name] = _Tap(node, *sums)
            return self._taps[name]

        return jax.tree.map_with_path(tap, module, is_leaf=lambda node: isinstance(node, Dense))

    def collect(self) -> dict[str, Moments]:
        """Of the matrices that were reached."""
        taps, self._taps = self._taps, {}
        return {
            name: Moments(np.asarray(tap.gram[...]), np.asarray(tap.magnitudes[...]))
            for name, tap in taps.items()
            if tap.calls[...]
        }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tap:
    weight: Dense
    gram: jax.Ref
    magnitudes: jax.Ref
    calls: jax.Ref

    def matmul(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        self.gram[...] += jnp.dot(rows.T, rows, precision="highest")
        self.magnitudes[...] += jnp.abs(rows).sum(0)
        self.calls[...] += 1
        return self.weight.matmul(x)
