"""The interface of a KV cache."""

from typing import Protocol, Self, TypeVar

from jaxtyping import Array, Float, Int


class Cache(Protocol):
    """One layer's past, as an immutable pytree."""

    def positions(self, count: int) -> Int[Array, "#batch n"]:
        """Where the next `count` entries will stand, for the rotary embedding."""

    def append(
        self, keys: Float[Array, "batch n kv_heads d"], values: Float[Array, "batch n kv_heads d"]
    ) -> Self:
        """The cache with `n` more entries."""

    def attend(self, queries: Float[Array, "batch n heads d"]) -> Float[Array, "batch n heads d"]:
        """Causal attention for the `n` entries appended last."""

    @property
    def nbytes(self) -> int:
        """The bytes that its arrays occupy."""


AnyCache = TypeVar("AnyCache", bound=Cache)
