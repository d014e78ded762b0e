"""The interface of a weight format."""

from typing import Protocol

from jaxtyping import Array, Float, Int

from calm_jax.kernels.vocabulary import Table


class Weight(Protocol):
    """A matrix of [rows, columns], as a pytree. Layers use it through these operations only."""

    def matmul(self, x: Float[Array, "... n"], *, transposed: bool = False) -> Array:
        """`x @ W`, or `x @ W.T`, in the dtype of `x`."""

    def take(self, ids: Int[Array, "..."]) -> Float[Array, "... columns"]:
        """The rows `W[ids]`."""

    def materialize(self) -> Float[Array, "rows columns"]:
        """The whole matrix."""

    def as_table(self) -> Array | Table:
        """The matrix as `kernels.vocabulary` takes it, without expanding a compressed one."""

    @property
    def nbytes(self) -> int:
        """The bytes that its arrays occupy."""
