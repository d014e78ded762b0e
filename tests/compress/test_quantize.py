"""Round-to-nearest, GPTQ and AWQ on single matrices."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import relative_error

from calm_jax.compress.awq import awq
from calm_jax.compress.gptq import gptq
from calm_jax.compress.moments import Moments
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest

METHODS = {
    "rtn": lambda matrix, _, format: round_to_nearest(matrix, format),
    "gptq": gptq,
    "awq": awq,
}
INPUTS, OUTPUTS, FORMAT = 80, 12, LowBitFormat(4, 32)  # the last group is short


def problem(inputs=INPUTS, tokens=1000):
    """A matrix, and correlated inputs of which a few are large, as in a language model."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(tokens, inputs)) + rng.normal(size=(tokens, 8)) @ rng.normal(
        size=(8, inputs)
    )
    x[:, ::16] *= 20
    return rng.normal(size=(inputs, OUTPUTS)).astype(np.float32), x


def quantized(method, matrix, x, format=FORMAT):
    moments = Moments(np.float32(x.T @ x), np.float32(np.abs(x).sum(0)))
    return METHODS[method](matrix, moments, format)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_rounding_is_within_half_a_step_and_really_packed(bits):
    matrix, _ = problem(128)
    weight = round_to_nearest(matrix, LowBitFormat(bits, 32))
    steps = np.ptp(matrix.reshape(4, 32, OUTPUTS), axis=1) / (2**bits - 1)
    # A step is rounded up to bfloat16, by at most 2⁻⁷.
    assert np.all(np.abs(weight.materialize() - matrix) <= steps.repeat(32, 0) / 2 * (1 + 2**-7))
    assert weight.nbytes == matrix.size * bits // 8 + steps.size * (2 + 1)


def test_gptq_agrees_with_solving_for_the_remaining_inputs_after_each():
    matrix, x = problem()
    weight = quantized("gptq", matrix, x)
    factors = np.float64(weight.input_scales)[:, None]
    squares = (x**2).sum(0)
    hessian = (x.T @ x + np.diag(0.1 * (squares + 1e-3 * np.median(squares)))) * factors * factors.T
    order = np.argsort(-np.diag(hessian))
    hessian, original = hessian[np.ix_(order, order)], (matrix / factors)[order]
    current = original.copy()
    for i, group in enumerate(order // 32):
        scale, zero = np.float64(weight.code.scales[group]), weight.code.zeros[group]
        current[i] = (np.clip(np.round(current[i] / scale) + zero, 0, 15) - zero) * scale
        done, rest = slice(i + 1), slice(i + 1, None)
        pull = hessian[rest, done] @ (current[done] - original[done])
        current[rest] = original[rest] - np.linalg.solve(hessian[rest, rest], pull)
    np.testing.assert_allclose(weight.materialize()[order], current * factors[order], atol=1e-6)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_searched_range_beats_the_whole_one_and_is_near_the_best(bits):
    format = LowBitFormat(bits, 32)
    groups, real = format.grouped(np.random.default_rng(0).standard_t(5, (80, 200)))

    def cost(errors):
        return (errors**2).sum(1, keepdims=True)

    whole, searched = (
        cost(grid.values(grid.integers(groups)) - groups)
        for grid in (format.fit(groups, real), format.search(groups, real, cost))
    )
    assert (searched <= whole * (1 + 1e-5)).all()
    weights, top, best = np.asarray(groups), 2**bits - 1, np.inf
    for share, zero in itertools.product(np.linspace(0.3, 1.3, 101), range(top + 1)):
        step = share * np.ptp(weights, axis=1, keepdims=True) / top
        rounded = (np.clip(np.round(weights / step) + zero, 0, top) - zero) * step
        best = np.minimum(best, cost(rounded - weights))
    assert searched.sum() < 1.02 * best.sum() < whole.sum()


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_calibration_beats_rounding_on_inputs_that_it_never_saw(method):
    matrix, x = problem()
    seen, unseen = x[:500], x[500:]
    ours, baseline = (
        relative_error(unseen @ quantized(name, matrix, seen).materialize(), unseen @ matrix)
        for name in (method, "rtn")
    )
    assert ours < 0.7 * baseline


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize("case", ["a silent input", "three tokens", "only zeros"])
def test_poor_calibration_still_gives_weights_near_the_old_ones(method, case):
    matrix, x = problem()
    x = {"a silent input": x * (np.arange(INPUTS) != 5), "three tokens": x[:3]}.get(case, 0 * x)
    assert relative_error(quantized(method, matrix, x).materialize(), matrix) < 0.5


@pytest.mark.parametrize("value", [0.0, 0.1, -3.0])
def test_a_constant_group_is_exact(value):
    matrix, _ = problem()
    matrix[32:] = value  # a whole group, and the short one
    assert np.array_equal(round_to_nearest(matrix, FORMAT).materialize()[32:], matrix[32:])


@pytest.mark.parametrize(("method", "inputs"), [("rtn", 2752), ("gptq", 576), ("awq", 576)])
def test_groups_of_128_that_do_not_divide_the_width(method, inputs):
    matrix, x = problem(inputs)
    weight = quantized(method, matrix, x, LowBitFormat(4, 128))
    # Uniform noise of a 15th of a range of about 5.2 σ is 0.1 σ.
    assert relative_error(weight.matmul(jnp.asarray(x[:64])), x[:64] @ matrix) < 0.12
    assert weight.code.scales.shape == (inputs // 128 + 1, OUTPUTS)
