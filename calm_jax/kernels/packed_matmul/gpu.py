"""The product on a GPU's tensor cores, from Ampere on. It reads a code as it is stored.

A quad of threads takes four neighbouring outputs, whose words one load brings, and decodes them in
registers. Scales are applied to the sums, in float32, so no weight is ever rounded. Where the
outputs alone would not fill the card, the inputs are split too, and XLA adds up the parts.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from calm_jax.errors import InputError
from calm_jax.kernels.packed_matmul.code import OCTET, STEP, Code
from calm_jax.kernels.packed_matmul.gpu_codes import OWN_OUTPUTS, Stretch, decode_run, prefetch_run
from calm_jax.kernels.warps.fields import pairs_as_octet
from calm_jax.kernels.warps.instructions import add_products
from calm_jax.kernels.warps.memory import load_pairs, store
from calm_jax.kernels.warps.threads import QUADS, WARPS, Register, Thread, launch, register

_OUTPUTS = WARPS * QUADS * OWN_OUTPUTS  # of a block
_MAX_ROWS = 64  # of a block, whose sums take a quarter of a thread's registers
_BLOCKS = 6 * 132  # that keep an H100's 132 cores busy
_MAX_SPLITS = 16
_INPUTS_PER_ROW = 4  # in each split at least, or its sums would far outweigh its weights

Sums = list[list[Register]]  # for each of a quad's outputs, of the rows 2m and 2m + 1 among eight


def _add_stretch(sums: Sums, stretch: Stretch, x_ref: Ref, row: Register) -> Sums:
    x = []
    for step in stretch.steps:
        x += pairs_as_octet(load_pairs(x_ref, (row, stretch.first), OCTET, [step]))
    if stretch.scales is None:
        return add_products(sums, stretch.weights, x)
    products = add_products([[0.0, 0.0]] * OWN_OUTPUTS, stretch.weights, x)
    return [
        [old + scale * new for old, new in zip(olds, news, strict=True)]
        for olds, news, scale in zip(sums, products, stretch.scales, strict=True)
    ]


def _kernel(
    inputs: tuple[Ref, Code], out_ref: Ref, *, split: Array, tile: Array, team: Array, rows: int
) -> None:
    x_ref, code = inputs
    splits, count, outputs = out_ref.shape
    thread = Thread.each()
    own = tile * _OUTPUTS + (thread.warp * QUADS + thread.quad) * OWN_OUTPUTS
    column = jnp.minimum(own, outputs - OWN_OUTPUTS)
    first_rows = [team * rows + first for first in range(0, rows, QUADS)]
    x_rows = [jnp.minimum(first + thread.quad, count - 1) for first in first_rows]

    def add_run(run: Array, totals: list[Sums]) -> list[Sums]:
        prefetch_run(code, run + 1, column, thread)
        for stretch in decode_run(code, run, column, thread):
            pairs = zip(totals, x_rows, strict=True)
            totals = [_add_stretch(sums, stretch, x_ref, row) for sums, row in pairs]
        return totals

    runs, zero = x_ref.shape[1] // STEP, register(0.0)
    nothing = [[[zero, zero] for _ in range(OWN_OUTPUTS)] for _ in first_rows]
    start, stop = (lax.div(runs * i, splits) for i in (split, split + 1))
    prefetch_run(code, start, column, thread)
    totals = lax.fori_loop(start, stop, add_run, nothing)

    for sums, first in zip(totals, first_rows, strict=True):
        for i in range(2):
            row = first + 2 * thread.member + i
            numbers = [two[i] for two in sums]
            store(out_ref, (split, row, column), numbers, where=(row < count) & (own < outputs))


def matmul(x: Float[Array, "rows inputs"], code: Code) -> Float[Array, "rows outputs"]:
    if x.dtype != jnp.bfloat16:
        raise InputError(f"The GPU kernel multiplies in bfloat16, not {x.dtype}. Use xla.")
    count, outputs = len(x), code.shape[1]
    if not count:
        return jnp.zeros((0, outputs), jnp.float32)
    if outputs < OWN_OUTPUTS:
        wider = jax.tree.map(lambda array: jnp.pad(array, [(0, 0), (0, OWN_OUTPUTS)]), code)
        return matmul(x, wider)[:, :outputs]
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % STEP)])
    rows = min(pl.cdiv(count, QUADS) * QUADS, _MAX_ROWS)
    teams, tiles = pl.cdiv(count, rows), pl.cdiv(outputs, _OUTPUTS)
    most = x.shape[1] // max(STEP, _INPUTS_PER_ROW * count)
    splits = max(min(_BLOCKS // (teams * tiles), most, _MAX_SPLITS), 1)
    parts = launch(
        functools.partial(_kernel, rows=rows),
        (x, code),
        jax.ShapeDtypeStruct((splits, count, outputs), jnp.float32),
        name="packed_matmul",
        split=splits,
        tile=tiles,
        team=teams,
    )
    # Unlike a reduction, plain additions join the kernel that uses the product.
    return functools.reduce(operator.add, parts)
