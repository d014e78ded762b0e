import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import relative_error

from calm_jax.kernels.vocabulary import argmax, cross_entropy, summed_cross_entropy

pytestmark = pytest.mark.kernels

SIZES = [(50, 4096), (50, 7), (49, 7), (1000, 256), (257, 256)]


def inputs(vocab):
    rng = np.random.default_rng(vocab)
    hidden, table = (jnp.float32(rng.normal(size=shape)) for shape in [(2, vocab, 8), (vocab, 8)])
    return 3 * hidden, table, np.stack([np.arange(vocab), rng.integers(vocab, size=vocab)])


@pytest.mark.parametrize(("vocab", "chunk"), SIZES)
def test_cross_entropy_matches_optax(vocab, chunk):
    hidden, table, targets = inputs(vocab)
    cotangent = jnp.float32(np.random.default_rng(0).normal(size=targets.shape))
    results = []
    for function in (
        lambda h, t: cross_entropy(h, t, targets, chunk=chunk),
        lambda h, t: optax.softmax_cross_entropy_with_integer_labels(h @ t.T, targets),
    ):
        value, pull_back = jax.vjp(function, hidden, table)
        results.append([value, *pull_back(cotangent)])
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize(("vocab", "rows"), [(50, None), (50, 7), (257, 256)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_the_summed_form_matches_optax_for_any_weights(
    monkeypatch, platform, vocab, rows, dtype, tolerance
):
    device = types.SimpleNamespace(platform=platform)
    monkeypatch.setattr("calm_jax.kernels.vocabulary.one_pass.target_device", lambda: device)
    hidden, table, targets = inputs(vocab)
    rng = np.random.default_rng(0)
    weights = jnp.float32(rng.normal(size=targets.shape) * (rng.random(targets.shape) < 0.7))

    def ours(h, t, w):
        return -3 * summed_cross_entropy(h.astype(dtype), t, targets, w, chunk_rows=rows)

    def plain(h, t, w):
        return -3 * (w * optax.softmax_cross_entropy_with_integer_labels(h @ t.T, targets)).sum()

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1, 2)))(hidden, table, weights))
        for f in (ours, plain)
    )
    assert max(map(relative_error, found, expected)) < tolerance


def test_the_summed_form_takes_three_products():
    rows, vocab, width = 256, 1024, 512
    shapes = [jax.ShapeDtypeStruct((n, width), jnp.float32) for n in (rows, vocab)]
    targets = jnp.zeros(rows, jnp.int32)
    step = jax.value_and_grad(lambda h, t: summed_cross_entropy(h, t, targets, 1.0), (0, 1))
    flops = jax.jit(step).lower(*shapes).compile().cost_analysis()["flops"]
    assert flops == pytest.approx(3 * 2 * rows * vocab * width, rel=0.02)


@pytest.mark.parametrize(("vocab", "chunk"), SIZES)
def test_argmax_matches_numpy_with_ties(vocab, chunk):
    hidden, table, _ = inputs(vocab)
    hidden, table = np.round(hidden), np.round(table / 2)  # whole numbers tie exactly
    np.testing.assert_array_equal(argmax(hidden, table, chunk=chunk), (hidden @ table.T).argmax(-1))


def test_full_logits_never_exist():
    rows, vocab = 2048, 128_257
    hidden, table = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (rows, vocab))
    targets = jnp.zeros(rows, jnp.int32)
    for function in argmax, jax.grad(lambda h, t: cross_entropy(h, t, targets).sum(), (0, 1)):
        memory = jax.jit(function).lower(hidden, table).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * rows * vocab / 6
