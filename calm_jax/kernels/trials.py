"""A job for each kernel at a real model's shapes, or on a CPU at smaller ones.

Each gives `run(implementation, *arguments)`, with the gradients where training needs them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from calm_jax.kernels.attention import causal_attention
from calm_jax.kernels.dispatch import candidate
from calm_jax.kernels.energy_loss import energy_loss
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul import LosslessCode, LowBitCode, packed_matmul
from calm_jax.kernels.packed_matmul.tiles import in_tiles
from calm_jax.kernels.paged_attention import paged_attention
from calm_jax.kernels.paged_attention.pages import PAGE, Codec, Pages, ring_length

Trial = tuple[Callable[..., Any], tuple[Any, ...]]


def _size(on_cpu: int, elsewhere: int) -> int:
    return on_cpu if jax.default_backend() == "cpu" else elsewhere


def _normal(seed: int, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), dtype)


def _energy_loss(latent_size: int) -> Trial:
    shape = _size(256, 8192), latent_size
    arguments = _normal(0, (8, *shape)), _normal(1, shape), _normal(2, shape) / 4 - 1

    def run(implementation: Any, noise: Any, *arrays: Any) -> Any:
        def total(*arrays: Any) -> Any:
            losses = energy_loss(*arrays, noise, implementation=implementation)  # type: ignore[misc]
            return losses.sum(), losses

        return jax.grad(total, (0, 1, 2), has_aux=True)(*arrays)

    return run, (_normal(3, (100, latent_size)), *arguments)


def _attention(dtype: str, head_size: int) -> Trial:
    length = _size(128, 2048)
    q, weights = (_normal(seed, (2, length, 8, head_size), dtype) for seed in (0, 1))
    k, v = (_normal(seed, (2, length, 4, head_size), dtype) for seed in (2, 3))

    def run(implementation: Any, weights: Any, *qkv: Any) -> Any:
        if implementation == "reference":
            weights, *qkv = (x.astype(jnp.float32) for x in (weights, *qkv))  # type: ignore[assignment]
        form: Any = "xla" if implementation == "reference" else implementation
        result, backward = jax.vjp(lambda *x: causal_attention(*x, implementation=form), *qkv)
        return result, backward(weights)

    return run, (weights, q, k, v)


def _paged_attention(dtype: str, head_size: int, keys: Codec, values: Codec) -> Trial:
    batch, pages = 16, _size(4, 128)
    shape = batch * pages, PAGE, 4, head_size
    encode = jax.jit(Pages.encode, static_argnums=1)
    pools = [encode(_normal(0, shape, dtype), keys), encode(_normal(1, shape, dtype), values)]
    if keys.bits or values.bits:  # an exact window is read by another kernel
        pools = [_with_window(pool, batch, seed, dtype) for seed, pool in enumerate(pools, 3)]
    rng = np.random.default_rng(0)
    table = rng.permutation(batch * pages).reshape(batch, pages).astype(np.int32)
    lengths = rng.integers(pages * PAGE // 2, pages * PAGE, batch, np.int32)
    lengths[:2] = 0, 2 * PAGE + 5  # an idle slot, and too few pages for every warp

    def run(implementation: Any, *arrays: Any) -> Any:
        return paged_attention(*arrays, implementation=implementation)

    # With flatter attention the values would cancel, and leave little but their rounding.
    queries = 2 * _normal(2, (batch, 16, head_size), dtype)
    return run, (queries, *pools, jnp.asarray(table), jnp.asarray(lengths))


def _with_window(pages: Pages, batch: int, seed: int, dtype: str) -> Pages:
    ring = jnp.arange(batch * ring_length(PAGE), dtype=jnp.int32).reshape(batch, -1)
    recent = _normal(seed, (ring.size, PAGE, pages.rows.shape[-1]), dtype)
    return dataclasses.replace(pages, window=PAGE, recent=recent, ring=ring)


def _random_code(
    bits: int | None, shape: tuple[int, int], group_size: int, scale_dtype: Any
) -> LosslessCode | LowBitCode:
    """Each group has a scale and a zero of its own, so that reading another's shows."""
    if not bits:
        return LosslessCode.encode(np.asarray(_normal(0, shape, "bfloat16")).view("u2"))[0]
    rng, groups = np.random.default_rng(0), (-(-shape[0] // group_size), shape[1])
    integers, zeros = (rng.integers(2**bits, size=x, dtype=np.uint8) for x in (shape, groups))
    scales = (rng.uniform(0.5, 2, groups) / 2**bits).astype(scale_dtype)
    return LowBitCode.encode(integers, scales, zeros, bits, group_size)


def _packed_matmul(dtype: str, bits: int | None) -> Trial:
    """`bits` is None for the lossless code."""
    side = _size(512, 4096)
    jobs = [(16, _random_code(bits, (side, side), 64, np.float16))]
    if candidate("packed_matmul", dtype=dtype) == "gpu":
        # That kernel is other code for many rows, and for sizes that fill no whole run or block.
        jobs.append((70, _random_code(bits, (576, 131), 128, jnp.bfloat16)))
    xs = [_normal(1, (rows, code.shape[0]), dtype) for rows, code in jobs]
    codes = [code for _, code in jobs]
    tiled = [in_tiles(code, library.kernels().tile) for code in codes] if library.runs_on() else []

    def run(implementation: Any, xs: Any, codes: Any, tiled: Any) -> Any:
        pairs = zip(xs, tiled if implementation == "cpu" else codes, strict=True)
        return [packed_matmul(x, code, implementation=implementation) for x, code in pairs]

    return run, (xs, *jax.device_put((codes, tiled)))


def _decoding_loop(dtype: str) -> Trial:
    """Products, writes and attention, in nested loops whose lengths the compiler does not know."""
    turns, width, head_size = PAGE, _size(64, 1024), 64
    kernel: Any = candidate("paged_attention", dtype=dtype, head_size=head_size)

    def attend(x: Any, states: Any, count: Any) -> Any:
        page = Pages.encode(states.reshape(1, PAGE, -1, head_size), Codec())
        queries, table = x.reshape(1, -1, head_size), jnp.zeros((1, 1), jnp.int32)
        mixed = paged_attention(queries, page, page, table, count[None], implementation=kernel)
        return mixed.reshape(x.shape)

    def run(_: Any, x: Any, matrix: Any, steps: Any) -> Any:
        def turn(step: Any, states: Any) -> Any:
            def layer(_: Any, state: Any) -> Any:
                return jnp.tanh(x + state @ matrix)

            seen = states[step - 1] + attend(x, states, step)
            return states.at[step].set(lax.fori_loop(0, step % 3 + 1, layer, seen))

        return lax.fori_loop(0, steps, turn, jnp.zeros((turns, *x.shape), dtype))

    matrix = _normal(1, (width, width), dtype) / (2 * width**0.5)
    return run, (_normal(0, (1, width), dtype), matrix, jnp.int32(turns - 1))


TRIALS: dict[str, Callable[..., Trial]] = {
    "energy_loss": _energy_loss,
    "attention": _attention,
    "decoding_loop": _decoding_loop,
    "packed_matmul": _packed_matmul,
    "paged_attention": _paged_attention,
}
