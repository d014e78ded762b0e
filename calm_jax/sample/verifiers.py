"""What a `verifier` argument names."""

import os
from collections.abc import Callable

from calm_jax._util.paths import PathLike
from calm_jax.answers.banks.verifier import Verifier, function_verifier, names_function
from calm_jax.answers.tasks.functions import open_function


def open_verifier(
    given: PathLike | Callable[[str, str], float], dtype: str | None = None
) -> Verifier:
    """A function or its FILE.py:NAME or module:NAME; or a token model, which alone needs JAX."""
    if callable(given):
        return function_verifier(given)
    name = os.fspath(given)
    if names_function(name):
        return function_verifier(open_function(name))
    from calm_jax.sample.judge import Judge

    return Judge.open(name, dtype)
