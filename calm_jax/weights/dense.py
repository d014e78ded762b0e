"""A weight held as a plain array."""

from flax import nnx
from jaxtyping import Array, Float, Int


class Dense(nnx.Module):
    """The `Weight` that training uses."""

    def __init__(self, value: Float[Array, "rows columns"]) -> None:
        self.value = nnx.Param(value)

    def matmul(self, x: Float[Array, "... n"], *, transposed: bool = False) -> Array:
        matrix = self.materialize().astype(x.dtype)
        return x @ (matrix.T if transposed else matrix)

    def take(self, ids: Int[Array, "..."]) -> Float[Array, "... columns"]:
        return self.materialize()[ids]

    def materialize(self) -> Float[Array, "rows columns"]:
        return self.value.get_value()

    @property
    def nbytes(self) -> int:
        return self.materialize().nbytes
