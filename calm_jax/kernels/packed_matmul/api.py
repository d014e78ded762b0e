"""Checks the arguments and chooses an implementation."""

import functools
import importlib
from typing import Any, Literal, get_args

import chex
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from calm_jax.core.mesh import cuda_generation, target_device
from calm_jax.core.sharding import map_shards
from calm_jax.errors import InputError
from calm_jax.kernels.packed_matmul.code import UNIT, Code

Implementation = Literal["reference", "xla", "tpu", "gpu"]


def available_implementations(dtype: DTypeLike, device: Any = None) -> list[Implementation]:
    """Those that take inputs of `dtype` on `device` (by default the one in use), best last."""
    device = device or target_device()
    if device.platform == "tpu" and dtype != jnp.float16:
        return ["reference", "xla", "tpu"]
    if cuda_generation(device) == 9 and dtype == jnp.bfloat16:  # only Hopper has `wgmma`
        return ["reference", "xla", "gpu"]
    return ["reference", "xla"]


def packed_matmul(
    x: Float[Array, "rows inputs"], code: Code, *, implementation: Implementation | None = None
) -> Float[Array, "rows outputs"]:
    """`x @ W` in float32, for the matrix W that `code` holds.

    >>> import numpy as np
    >>> from calm_jax.kernels.packed_matmul import LowBitCode
    >>> integers, scale, zero = np.array([[3], [9]]), np.full((1, 1), 0.5), np.ones((1, 1))
    >>> packed_matmul(jnp.ones((1, 2)), LowBitCode.encode(integers, scale, zero, 4, 32)).item()
    5.0

    Args:
        implementation: By default the best for the platform. One that is named runs or fails.
    """
    chex.assert_rank(x, 2)
    chex.assert_axis_dimension_comparator(
        x, 1, lambda inputs: 0 <= code.shape[0] - inputs < UNIT, f"about {code.shape[0]}"
    )
    implementation = implementation or available_implementations(x.dtype)[-1]
    if implementation not in get_args(Implementation):
        raise InputError(
            f"There is no implementation {implementation!r}. "
            f"Choose from {', '.join(get_args(Implementation))}."
        )
    return _run(x, code, implementation)


@functools.partial(jax.jit, static_argnums=2)  # a model's layers share one trace
def _run(x: Array, code: Code, implementation: str) -> Array:
    # Imported late, since loading Pallas takes longer than many a CPU job.
    module = importlib.import_module(f"{__package__}.{implementation}")
    arrays, structure = jax.tree.flatten(code)
    return map_shards(
        lambda x, *arrays: module.matmul(x, jax.tree.unflatten(structure, arrays)),
        [jnp.pad(x, [(0, 0), (0, -x.shape[1] % UNIT)]), *arrays],
        [("batch", None), *[(None, None)] * len(arrays)],
        ("batch", None),
    )
