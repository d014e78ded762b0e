"""The product as a Pallas TPU kernel: the VPU decodes 128 inputs, and the MXU takes them at once.

Outputs lie along the lanes. A row of words is broadcast over the sublanes, each of which shifts out
its own field, so nothing moves between lanes.
"""

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

from calm_jax.kernels.packed_matmul.code import RUN, STEP, UNIT, Code, wide_dtype

_VMEM_BUDGET = 2 * 2**20  # for a block of the code, and again for one of x; each is held twice
_MAX_ROWS, _MAX_OUTPUTS = 256, 512
_SUBLANES, _LANES = 8, 128


class _Run:
    """Decodes a run from a code whose arrays are refs. It is the `Unit` that `tiles` is at."""

    def __init__(self, index: Array, outputs: int) -> None:
        self.k = lax.broadcasted_iota(jnp.int32, (UNIT, outputs), 0)
        self._index, self._place = index, 0
        self._lines: dict[tuple[int, int], Array] = {}

    def tiles(self, code: Code) -> Iterator[Array]:
        """Each unit's weights. Those past the end of the matrix are zero."""
        units = code.shape[0] // UNIT
        for self._place in range(RUN):
            tile = code.decode(self)
            if 0 < units % RUN <= self._place:
                tile = jnp.where(self.k < (units - self._unit(self._place)) * UNIT, tile, 0.0)
            yield tile

    def words(self, array: Array, width: int) -> Array:
        first = self._unit(self._place) * width
        return self._join([self._load(array, first + i) for i in range(width)])

    def line(self, array: Array, span: int) -> Array:
        return self._line(array, span, self._place)

    def spread(self, line: Array) -> Array:
        return self._join([line])

    def sum_before(self, function: Callable[..., Array], arrays: Sequence[Array]) -> Array:
        terms = (function(*(self._line(a, 1, p) for a in arrays)) for p in range(self._place))
        return sum(terms, self.line(arrays[0], 1) * 0)

    def _unit(self, place: int) -> Array:
        return self._index * RUN + place

    def _load(self, ref: Array, row: Array) -> Array:
        return ref[pl.ds(jnp.minimum(row, ref.shape[0] - 1), 1), :]

    def _line(self, ref: Array, span: int, place: int) -> Array:
        key = id(ref), 0 if span % RUN == 0 or ref.shape[0] == 1 else place
        if key not in self._lines:
            self._lines[key] = self._load(ref, lax.div(self._unit(place), span))
        return self._lines[key]

    def _join(self, lines: list[Array]) -> Array:
        """The tile in which each line fills an equal share of the unit."""
        shape, share = (_SUBLANES, self.k.shape[1]), UNIT // len(lines)

        def register(first: int) -> Array:
            rows = jnp.broadcast_to(lines[first // share], shape)
            for start in range(share, _SUBLANES, share):
                rows = jnp.where(self.k[:_SUBLANES] < start, rows, lines[(first + start) // share])
            return rows

        return jnp.concatenate([register(first) for first in range(0, UNIT, _SUBLANES)])


def _kernel(x_ref: Ref, code: Code, out_ref: Ref, widened: list[Ref | None]) -> None:
    def widen(ref: Ref, scratch: Ref | None) -> Ref:
        """A row of a narrower type shares its sublane with others, and cannot be loaded alone."""
        if scratch is None:
            return ref
        scratch[...] = ref[...].astype(scratch.dtype)
        return scratch

    refs, structure = jax.tree.flatten(code)
    code = jax.tree.unflatten(structure, map(widen, refs, widened))
    precision = lax.Precision.HIGHEST if x_ref.dtype == jnp.float32 else None
    out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

    @pl.loop(0, x_ref.shape[1] // STEP)
    def _(index: Array) -> None:
        weights = jnp.concatenate(list(_Run(index, out_ref.shape[1]).tiles(code)))
        x = x_ref[:, pl.ds(pl.multiple_of(index * STEP, STEP), STEP)]
        out_ref[...] += jnp.dot(
            x, weights.astype(x.dtype), precision=precision, preferred_element_type=jnp.float32
        )


def _block(size: int, bytes_each: int, multiple: int, most: int) -> int:
    fitting = min(_VMEM_BUDGET // bytes_each, most, size + multiple - 1)
    return max(fitting // multiple, 1) * multiple


def matmul(x: Float[Array, "rows inputs"], code: Code) -> Float[Array, "rows outputs"]:
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % STEP)])
    # A TPU has no float16, which imported scales are in.
    code = jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype == jnp.float16 else a, code)
    arrays, outputs = jax.tree.leaves(code), code.shape[1]
    rows = _block(len(x), x.shape[1] * x.dtype.itemsize, 32 // x.dtype.itemsize, _MAX_ROWS)
    columns = _block(outputs, sum(4 * len(array) for array in arrays), _LANES, _MAX_OUTPUTS)
    # Neither rows nor outputs mix, so whatever pads the last blocks reaches no stored result.
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(x), outputs), jnp.float32),
        grid=(pl.cdiv(len(x), rows), pl.cdiv(outputs, columns)),
        in_specs=[
            pl.BlockSpec((rows, x.shape[1]), lambda i, j: (i, 0)),
            jax.tree.map(lambda a: pl.BlockSpec((len(a), columns), lambda i, j: (0, j)), code),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j: (i, j)),
        scratch_shapes=[
            [
                pltpu.VMEM((len(a), columns), wide_dtype(a)) if a.dtype.itemsize < 4 else None
                for a in arrays
            ]
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel", "parallel"]),
        name="packed_matmul",
    )(x, code)
