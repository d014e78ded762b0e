"""The kernels that have no benchmark of their own, each against the plain product."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from calm_jax.bench.roofline import Roofline, Work
from calm_jax.bench.timing import compare
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest
from calm_jax.kernels import vocabulary
from calm_jax.kernels.attention.api import best_implementation, causal_attention
from calm_jax.kernels.by_output import by_output_matmul
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul import LosslessCode, available_implementations, packed_matmul
from calm_jax.kernels.packed_matmul.tiles import in_tiles
from calm_jax.weights.dfloat11 import Stream

Rows = list[dict[str, Any]]

_ON_CPU, _ELSEWHERE = (512, 2048), (8192, 8192)  # rows and width
_MOST_HEADS = 8  # the plain attention stores each one's scores
_COPIES = 8  # of a matrix on an accelerator, whose cache holds one and whose launch outlasts it


def bench_kernels(
    rows: int | None, width: int | None, vocab: int, dtype: DTypeLike, repeats: int
) -> Rows:
    sizes = _ON_CPU if jax.default_backend() == "cpu" else _ELSEWHERE
    rows, width = rows or sizes[0], width or sizes[1]
    return [
        *_vocabulary(rows, width // 4, vocab, dtype, repeats),
        *(row for few in (1, 16) for row in _packed_matmul(few, width, dtype, repeats)),
        *_causal_attention(rows, min(width // 128, _MOST_HEADS), dtype, repeats),
    ]


def _against_first(
    work: str,
    programs: dict[str, tuple[Callable[..., Any], Work]],
    arguments: tuple[Any, ...],
    dtype: DTypeLike,
    repeats: int,
) -> Rows:
    timed = compare({name: program for name, (program, _) in programs.items()}, arguments, repeats)
    plain, roofline = next(iter(timed.values()))["seconds"], Roofline.measure(dtype)
    return [
        {
            "work": work,
            "form": name,
            **times,
            "speedup": plain / times["seconds"],
            "roofline_share": roofline.least_seconds([programs[name][1]]) / times["seconds"],
        }
        for name, times in timed.items()
    ]


def _vocabulary(rows: int, width: int, vocab: int, dtype: DTypeLike, repeats: int) -> Rows:
    hidden, table = (jax.random.normal(jax.random.key(n), (n, width), dtype) for n in (rows, vocab))
    targets, flops = jnp.arange(rows) % vocab, 2 * rows * width * vocab

    def logits(hidden: Any, table: Any) -> Any:
        return jnp.dot(hidden, table.T, preferred_element_type=jnp.float32)

    def plain(hidden: Any, table: Any, targets: Any) -> Any:
        return -jax.nn.log_softmax(logits(hidden, table))[jnp.arange(rows), targets]

    in_one_pass = functools.partial(vocabulary.summed_cross_entropy, weights=1.0)

    def with_gradients(loss: Callable[..., Any]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda *both: loss(*both, targets).sum(), (0, 1))

    choosing, learning = Work(flops, table.nbytes), Work(3 * flops, 3 * table.nbytes)
    works: dict[str, Any] = {
        "argmax": {
            "plain": (lambda *both: logits(*both).argmax(-1), choosing),
            "xla": (vocabulary.argmax, choosing),
        },
        "cross-entropy and gradients": {
            "plain": (with_gradients(plain), learning),
            "xla": (with_gradients(in_one_pass), learning),
        },
    }
    arguments = (hidden, table / width**0.5), dtype, repeats
    return [row for work in works for row in _against_first(work, works[work], *arguments)]


def _packed_matmul(rows: int, side: int, dtype: DTypeLike, repeats: int) -> Rows:
    matrix = np.asarray(jax.random.normal(jax.random.key(0), (side, side), jnp.bfloat16))
    weights = jax.device_put(
        {
            "dense": np.ascontiguousarray(matrix.T, dtype),
            "lossless": LosslessCode.encode(matrix.view(np.uint16))[0],
            "4 bits": round_to_nearest(matrix, LowBitFormat(4)).code,
            "dfloat11": Stream.encode([matrix.T]).split([(side, side)])[0],
        }
    )

    if library.runs_on():
        tile = library.kernels().tile
        weights["in tiles"] = {n: in_tiles(weights[n], tile) for n in ("lossless", "4 bits")}

    def product(name: str, implementation: Any, x: Any, weights: dict[str, Any]) -> Any:
        if implementation == "cpu":
            return packed_matmul(x, weights["in tiles"][name], implementation=implementation)
        if implementation:
            return packed_matmul(x, weights[name], implementation=implementation)
        return by_output_matmul(x, weights[name]) if name == "dense" else weights[name].matmul(x)

    def products(name: str, implementation: Any, x: Any, copies: list[Any]) -> Any:
        return [product(name, implementation, x, weights) for weights in copies]

    others = 0 if jax.default_backend() == "cpu" else _COPIES - 1
    copies = [weights, *(jax.tree.map(jnp.copy, weights) for _ in range(others))]
    sizes = {name: sum(a.nbytes for a in jax.tree.leaves(weights[name])) for name in weights}
    tuned = available_implementations(jnp.dtype(dtype))[1:]
    forms = [("dense", ""), *((n, i) for n in ("lossless", "4 bits") for i in tuned)]
    programs: Any = {
        f"{name} {implementation}".strip(): (
            functools.partial(products, name, implementation),
            Work(2 * rows * side**2, sizes[name], len(copies)),
        )
        for name, implementation in [*forms, ("dfloat11", "")]
    }
    x = jax.random.normal(jax.random.key(1), (rows, side), dtype)
    work = f"{len(copies)} × a product of {rows} rows"
    return _against_first(work, programs, (x, copies), dtype, repeats)


def _causal_attention(length: int, heads: int, dtype: DTypeLike, repeats: int) -> Rows:
    qkv = jax.random.normal(jax.random.key(0), (3, 1, length, heads, 64), dtype)

    def gradients(implementation: Any, qkv: Any) -> Any:
        return jax.grad(lambda x: causal_attention(*x, implementation=implementation).sum())(qkv)

    cost = Work(6 * length**2 * heads * 64, 2 * qkv.nbytes)
    names = dict.fromkeys(["xla", best_implementation(length, 64, qkv.dtype)])
    programs: Any = {name: (functools.partial(gradients, name), cost) for name in names}
    return _against_first("causal attention's gradients", programs, (qkv,), dtype, repeats)
