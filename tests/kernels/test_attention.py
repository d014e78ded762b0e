import contextlib
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error
from jax.experimental.pallas import tpu as pltpu

from calm_jax.kernels.attention import ATTENTION, causal_attention

pytestmark = pytest.mark.kernels


def plain(q, k, v):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, precision="highest") / q.shape[-1] ** 0.5
    weights = jax.nn.softmax(jnp.where(np.tri(q.shape[1]), scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v, precision="highest")


@pytest.mark.parametrize("name", ["xla", "splash", "cudnn"])
def test_value_and_gradients(name):
    dtype = jnp.bfloat16 if jax.default_backend() != "cpu" else jnp.float32
    native = name in ("xla", ATTENTION.best(length=128, head_size=64, dtype=dtype))
    if name == "cudnn" and not native:
        pytest.skip("cuDNN needs a GPU")
    rng = np.random.default_rng(0)
    *arrays, cotangent = (
        jnp.asarray(rng.normal(size=(2, 128, h, 64)), dtype) for h in (4, 2, 2, 4)
    )

    def run(function, dtype):
        value, pull_back = jax.vjp(function, *(x.astype(dtype) for x in arrays))
        return value, *pull_back(cotangent.astype(dtype))

    # The simpler interpreter, since the one that simulates memory has no vmap.
    with contextlib.nullcontext() if native else pltpu.force_tpu_interpret_mode(True):
        actual = run(lambda *x: causal_attention(*x, implementation=name), dtype)
    errors = map(relative_error, actual, run(plain, jnp.float32))
    assert max(errors) < (1e-5 if dtype == jnp.float32 else 2e-2)


@pytest.mark.parametrize(
    ("platform", "capability", "length", "head_size", "dtype", "expected"),
    [
        ("tpu", "", 2048, 160, jnp.bfloat16, "splash"),
        ("tpu", "", 64, 32, jnp.bfloat16, "xla"),
        ("gpu", "9.0", 2048, 160, jnp.bfloat16, "cudnn"),
        ("gpu", "8.0", 2048, 160, jnp.bfloat16, "xla"),
        ("gpu", "9.0", 2048, 64, jnp.float32, "xla"),
        ("gpu", "7.5", 2048, 64, jnp.bfloat16, "xla"),
        ("cpu", "", 2048, 64, jnp.bfloat16, "xla"),
    ],
)
def test_choice(platform, capability, length, head_size, dtype, expected):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert ATTENTION.best(device, length=length, head_size=head_size, dtype=dtype) == expected
