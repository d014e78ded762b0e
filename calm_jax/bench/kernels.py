"""The kernels that have no benchmark of their own, each against the plain product."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from calm_jax._util.results import result
from calm_jax.bench.roofline import Roofline, Work
from calm_jax.bench.workload import Rival, Timings, timings
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest
from calm_jax.core.types import compute_dtype
from calm_jax.kernels import vocabulary
from calm_jax.kernels.attention.api import ATTENTION, causal_attention
from calm_jax.kernels.attention.api import Implementation as AttentionForm
from calm_jax.kernels.by_output import by_output_matmul
from calm_jax.kernels.native import library
from calm_jax.kernels.packed_matmul import (
    PACKED_MATMUL,
    Implementation,
    LosslessCode,
    packed_matmul,
)
from calm_jax.kernels.packed_matmul.tiles import in_tiles
from calm_jax.kernels.timing import compare
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import KernelsBench
from calm_jax.weights.dfloat11 import Stream

Programs = dict[str, tuple[Callable[..., object], Work]]  # each with the least that it costs

_ON_CPU, _ELSEWHERE = (512, 2048), (8192, 8192)  # rows and width
_MOST_HEADS = 8  # the plain attention stores each one's scores
_COPIES = 8  # of a matrix on an accelerator, whose cache holds one and whose launch outlasts it


@result
class KernelRow(Rival):
    work: str
    form: str


Rows = list[KernelRow]


@called_with(KernelsBench)
def bench_kernels(settings: KernelsBench) -> Timings[KernelRow]:
    dtype, repeats = compute_dtype(settings.dtype), settings.repeats
    sizes = _ON_CPU if jax.default_backend() == "cpu" else _ELSEWHERE
    rows, width = settings.rows or sizes[0], settings.width or sizes[1]
    found = _vocabulary(rows, width // 4, settings.vocab_size, dtype, repeats)
    for few in 1, 16:
        found += _packed_matmul(few, width, dtype, repeats)
    found += _causal_attention(rows, min(width // 128, _MOST_HEADS), dtype, repeats)
    return timings(found, dtype, repeats)


def _against_first(
    work: str, programs: Programs, arguments: PyTree, dtype: DTypeLike, repeats: int
) -> Rows:
    timed = compare({name: program for name, (program, _) in programs.items()}, arguments, repeats)
    plain = next(iter(timed.values()))
    roofline = Roofline.measure(dtype)
    return [
        KernelRow(
            **times,
            work=work,
            form=name,
            speedup=plain.seconds / times.seconds,
            roofline_share=roofline.least_seconds([programs[name][1]]) / times.seconds,
        )
        for name, times in timed.items()
    ]


def _vocabulary(rows: int, width: int, vocab: int, dtype: DTypeLike, repeats: int) -> Rows:
    hidden, table = (jax.random.normal(jax.random.key(n), (n, width), dtype) for n in (rows, vocab))
    targets, flops = jnp.arange(rows) % vocab, 2 * rows * width * vocab

    def logits(hidden: Array, table: Array) -> Array:
        return jnp.dot(hidden, table.T, preferred_element_type=jnp.float32)

    def plain(hidden: Array, table: Array, targets: Array) -> Array:
        return -jax.nn.log_softmax(logits(hidden, table))[jnp.arange(rows), targets]

    in_one_pass = functools.partial(vocabulary.summed_cross_entropy, weights=1.0)

    def with_gradients(loss: Callable[..., Array]) -> Callable[..., object]:
        return jax.value_and_grad(lambda *both: loss(*both, targets).sum(), (0, 1))

    choosing, learning = Work(flops, table.nbytes), Work(3 * flops, 3 * table.nbytes)
    works: dict[str, Programs] = {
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

    def product(
        name: str, implementation: Implementation | None, x: Array, weights: PyTree
    ) -> Array:
        if implementation == "cpu":
            return packed_matmul(x, weights["in tiles"][name], implementation=implementation)
        if implementation:
            return packed_matmul(x, weights[name], implementation=implementation)
        return by_output_matmul(x, weights[name]) if name == "dense" else weights[name].matmul(x)

    def products(
        name: str, implementation: Implementation | None, x: Array, copies: PyTree
    ) -> list[Array]:
        return [product(name, implementation, x, weights) for weights in copies]

    others = 0 if jax.default_backend() == "cpu" else _COPIES - 1
    copies = [weights, *(jax.tree.map(jnp.copy, weights) for _ in range(others))]
    sizes = {name: sum(a.nbytes for a in jax.tree.leaves(weights[name])) for name in weights}
    tuned = PACKED_MATMUL.available(dtype=jnp.dtype(dtype).name)[1:]
    packed = [(name, form) for name in ("lossless", "4 bits") for form in tuned]
    forms = [("dense", None), *packed, ("dfloat11", None)]
    programs: Programs = {
        f"{name} {implementation}" if implementation else name: (
            functools.partial(products, name, implementation),
            Work(2 * rows * side**2, sizes[name], len(copies)),
        )
        for name, implementation in forms
    }
    x = jax.random.normal(jax.random.key(1), (rows, side), dtype)
    work = f"{len(copies)} × a product of {rows} rows"
    return _against_first(work, programs, (x, copies), dtype, repeats)


def _causal_attention(length: int, heads: int, dtype: DTypeLike, repeats: int) -> Rows:
    qkv = jax.random.normal(jax.random.key(0), (3, 1, length, heads, 64), dtype)

    def gradients(implementation: AttentionForm, qkv: Array) -> Array:
        return jax.grad(lambda x: causal_attention(*x, implementation=implementation).sum())(qkv)

    cost = Work(6 * length**2 * heads * 64, 2 * qkv.nbytes)
    names = ATTENTION.available(length=length, head_size=64, dtype=qkv.dtype.name)
    programs: Programs = {name: (functools.partial(gradients, name), cost) for name in names}
    return _against_first("causal attention's gradients", programs, (qkv,), dtype, repeats)
