"""Random draws that do not depend on how a batch is cut up."""

from collections.abc import Callable

import jax
from jaxtyping import Array, Int, PRNGKeyArray


def by_row(
    sample: Callable[[PRNGKeyArray, tuple[int, ...]], Array],
    key: PRNGKeyArray,
    shape: tuple[int, ...],
    rows: Int[Array, "batch"] | None,
    axis: int = 0,
) -> Array:
    """`sample(key, shape)`. Given the `rows`' numbers in the whole batch, each has its own key."""
    if rows is None:
        return sample(key, shape)
    one_row = shape[:axis] + shape[axis + 1 :]
    return jax.vmap(lambda row: sample(jax.random.fold_in(key, row), one_row), 0, axis)(rows)
