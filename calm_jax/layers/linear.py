"""Layers that are little more than their weights."""

import copy

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from calm_jax.core.sharding import Axes
from calm_jax.core.trees import Tree
from calm_jax.weights import Dense, Weight
from calm_jax.weights.bfloat16 import Bfloat16
from calm_jax.weights.dense import ByOutput

INIT_STD = 0.02

# Logical axes. A FAN_OUT map and the FAN_IN map after it exchange nothing in between.
FAN_OUT, FAN_IN, PLAIN = ("width", "features"), ("features", "width"), ("width", None)


def _initial(shape: tuple[int, int], axes: Axes, std: float | None, rngs: nnx.Rngs) -> Weight:
    """Normal with this `std`, or without one Xavier's uniform."""
    if std is None:
        return Dense(jax.nn.initializers.xavier_uniform()(rngs.params(), shape, jnp.float32), axes)
    return Dense(std * jax.random.normal(rngs.params(), shape, jnp.float32), axes)


class Linear(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        axes: Axes = PLAIN,
        *,
        bias: bool = True,
        std: float | None = INIT_STD,
        rngs: nnx.Rngs,
    ) -> None:
        self.weight = _initial((inputs, outputs), axes, std, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = self.weight.matmul(x)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


def laid_out_for_decoding(model: Tree) -> Tree:
    """The same model, with each linear map stored as this platform reads it fastest."""

    def lay_out(node: object) -> object:
        if isinstance(node, Linear) and type(node.weight) is Dense:
            weight = ByOutput(node.weight)
            node = copy.copy(node)
            node.weight = weight
        return node

    if jax.default_backend() != "cpu":
        return model
    return jax.tree.map(lay_out, model, is_leaf=lambda node: isinstance(node, Linear))


def packed_as_bfloat16(model: Tree) -> Tree:
    """The same model on the host, with its dense matrices as the CPU kernel takes bfloat16."""

    def pack(node: object) -> object:
        if isinstance(node, Linear | Embedding) and type(node.weight) is Dense:
            matrix = node.weight.value.get_value()
            node = copy.copy(node)
            is_linear = isinstance(node, Linear)
            node.weight = Bfloat16.encode(matrix) if is_linear else Bfloat16.encode(matrix.T).T
        return node

    return jax.tree.map(pack, model, is_leaf=lambda node: isinstance(node, Linear | Embedding))


class Embedding(nnx.Module):
    """Token vectors. Its `dtype` is the one in which the layers after it compute."""

    def __init__(self, vocab_size: int, width: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.weight = _initial((vocab_size, width), (None, "width"), INIT_STD, rngs)
        self.dtype = jnp.dtype(dtype)

    def __call__(self, tokens: Int[Array, "..."]) -> Float[Array, "... width"]:
        # Casting after the look-up lets a frequent token's gradients add up in float32.
        return self.weight.take(tokens).astype(self.dtype)


class GatedMlp(nnx.Module):
    """down(silu(gate x) · up x)."""

    def __init__(self, width: int, hidden: int, *, bias: bool = False, rngs: nnx.Rngs) -> None:
        self.gate = Linear(width, hidden, FAN_OUT, bias=bias, rngs=rngs)
        self.up = Linear(width, hidden, FAN_OUT, bias=bias, rngs=rngs)
        self.down = Linear(hidden, width, FAN_IN, bias=bias, rngs=rngs)

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))
