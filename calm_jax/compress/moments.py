"""What calibration learns about the inputs of a matrix, and how it listens for them."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from calm_jax.core.trees import name_of
from calm_jax.weights import Dense


class Moments(NamedTuple):
    """Sums over the inputs x. No method depends on how many there were."""

    gram: Float[np.ndarray, "inputs inputs"]  # of xxᵀ
    magnitudes: Float[np.ndarray, "inputs"]  # of |x|


def squared_output(matrix: Array, gram: Any) -> Array:
    """Σ |x @ matrix|² over the inputs that `gram` sums."""
    return jnp.sum(matrix * jnp.dot(gram, matrix, precision="highest"))


class Recorder:
    """Adds up the `moments` of what reaches some matrices, through any code and any loop."""

    def __init__(self) -> None:
        self._moments: dict[str, Moments] = {}

    def tapped(self, module: Any, names: Collection[str]) -> Any:
        """`module`, with the `Dense` weights of these names reporting here."""

        def tap(path: Any, node: Any) -> Any:
            return _Tap(node, name_of(path), self) if name_of(path) in names else node

        return jax.tree.map_with_path(tap, module, is_leaf=lambda node: isinstance(node, Dense))

    def add(self, name: str, *sums: Any) -> None:
        so_far = self._moments.get(name, (0, 0))
        self._moments[name] = Moments(*map(np.add, so_far, map(np.asarray, sums)))

    def collect(self) -> dict[str, Moments]:
        jax.effects_barrier()
        moments, self._moments = self._moments, {}
        return moments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Tap:
    weight: Dense
    name: str = dataclasses.field(metadata={"static": True})
    recorder: Recorder = dataclasses.field(metadata={"static": True})

    def matmul(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        sums = jnp.dot(rows.T, rows, precision="highest"), jnp.abs(rows).sum(0)
        jax.debug.callback(functools.partial(self.recorder.add, self.name), *sums, ordered=True)
        return self.weight.matmul(x)
