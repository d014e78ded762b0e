"""Runs the PTX that CUDA's compiler is given for a kernel, in NumPy, as NVIDIA's manual defines it.

It checks what the kernels' own interpreter takes on trust: their instructions' text, every
address's bounds and alignment, and that a whole warp reaches what it must do together.
"""

import contextlib
import functools
import operator
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.chips import compile_for
from calm_jax.kernels.warps import memory, threads

SPACING = 40  # bits of an address that lie within one array
LANE = np.arange(32)
BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "min": np.minimum,
    "max": np.maximum,
}
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def read_as(bits, kind):
    """Registers hold 64 bits. Integers are computed in int64, and floats in float64."""
    if kind in ("f32", "f16", "bf16"):
        dtype = np.dtype({"f32": np.float32, "f16": np.float16, "bf16": jnp.bfloat16}[kind])
        return bits.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64)
    if kind == "pred":
        return bits & 1
    return bits.astype(f"{'i' if kind[0] == 's' else 'u'}{int(kind[1:]) // 8}").astype(np.int64)


def bits_of(values, kind):
    if kind == "f32":
        return values.astype(np.float32).view(np.uint32).astype(np.int64)
    if kind == "bf16":
        return values.astype(jnp.bfloat16).view(np.uint16).astype(np.int64)
    return read_as(values, kind)


def halves(bits):
    return np.stack([read_as(bits, "bf16"), read_as(bits >> 16, "bf16")])


def joined(low, high):
    return bits_of(low, "bf16") | bits_of(high, "bf16") << 16


def mma(a, b, c):
    """By the manual's tables of the fragments of m16n8k16."""
    group, member, warps = LANE // 4, LANE % 4, len(a[0]) // 32
    left, right = np.zeros((warps, 16, 16)), np.zeros((warps, 16, 8))
    for i, numbers in enumerate(x.reshape(warps, 32) for pair in a for x in halves(pair)):
        left[:, group + 8 * (i in (2, 3, 6, 7)), 2 * member + i % 2 + 8 * (i >= 4)] = numbers
    for i, numbers in enumerate(x.reshape(warps, 32) for pair in b for x in halves(pair)):
        right[:, 2 * member + i % 2 + 8 * (i >= 2), group] = numbers
    product = left @ right
    own = (product[:, group + 8 * (i >= 2), 2 * member + i % 2].ravel() for i in range(4))
    return [bits_of(read_as(x, "f32") + y, "f32") for x, y in zip(c, own, strict=True)]


def arithmetic(name, modifiers, sources):
    kind = modifiers[-1]
    if name == "cvt":
        if modifiers[-2] == "bf16x2":
            return joined(read_as(sources[1], kind), read_as(sources[0], kind))
        return bits_of(read_as(sources[0], kind), modifiers[-2])
    if kind == "bf16x2":
        return joined(*(halves(sources[0]) * halves(sources[1]) + halves(sources[2])))
    if name in ("mov", "cvta"):
        return sources[0]
    if name == "selp":
        return np.where(sources[2] & 1, sources[0], sources[1])
    a, b, c = [*(read_as(x, kind) for x in sources), None, None][:3]
    width = 1 if kind == "pred" else int(kind[1:])
    if name == "setp":
        return COMPARISONS[modifiers[0]](a, b).astype(np.int64)
    if "wide" in modifiers:
        return a * b + (sources[2] if name == "mad" else 0)
    if name == "prmt":
        digits = [c >> 4 * i & 15 for i in range(4)]
        chosen = [(b << 32 | a) >> 8 * (digit & 7) & 255 for digit in digits]
        filled = [np.where(d & 8, (x >> 7) * 255, x) for d, x in zip(digits, chosen, strict=True)]
        return sum(x << 8 * i for i, x in enumerate(filled))
    if name == "lop3":
        rows = [row for row in range(8) if sources[3][0] >> row & 1]
        terms = ((a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows)
        return bits_of(functools.reduce(operator.or_, terms), kind)
    if name == "bfe":
        on_top = a << 64 - b - c
        return on_top >> 64 - c & (-1 if kind[0] == "s" else (1 << c) - 1)
    if name == "shf":
        both, count = b << 32 | a, c & 31
        return bits_of(both << count >> 32 if modifiers[0] == "l" else both >> count, kind)
    others = {
        "mad": lambda: a * b + c,
        "fma": lambda: a * b + c,
        "shl": lambda: a << b,
        "shr": lambda: a >> b,
        "not": lambda: ~a,
        "neg": lambda: -a,
        "ex2": lambda: np.exp2(a),
        "popc": lambda: np.bitwise_count(a),
    }
    result = BINARY[name](a, b) if name in BINARY else others[name]()
    if "hi" in modifiers:
        result >>= width
    return bits_of(np.maximum(result, 0) if "relu" in modifiers else result, kind)


class Machine:
    """All threads of all blocks at once. Those that are furthest behind go first."""

    def __init__(self, arrays, grid):
        self.memory = [np.array(x, order="C").reshape(-1).view(np.uint8) for x in arrays]
        *blocks, thread = np.indices((*grid, threads.THREADS)).reshape(len(grid) + 1, -1)
        self.registers = {f"%ctaid.{x}": i for x, i in zip("xyz", blocks[::-1], strict=True)}
        self.registers["%tid.x"] = thread

    def read(self, operand):
        if operand.startswith("{"):
            return [self.read(x) for x in operand[1:-1].split(",")]
        if operand.startswith("%") or operand in self.registers:
            return self.registers.get(operand, np.full(len(self.active), -1))[self.active]
        return np.full(self.active.sum(), int(operand.replace("0f", "0x").rstrip("U"), 0))

    def write(self, operand, values):
        for name, value in zip(operand.strip("{}").split(","), values, strict=True):
            self.registers.setdefault(name, np.full(len(self.active), -1))[self.active] = value

    def places(self, operand, size):
        base, _, offset = operand[1:-1].partition("+")
        address = self.read(base) + int(offset or 0)
        [array] = np.unique(address >> SPACING)
        data, start = self.memory[array - 1], address % 2**SPACING
        assert (start % size == 0).all(), f"{operand} is misaligned"
        assert (start + size <= len(data)).all(), f"{operand} is out of bounds"
        return data, start[:, None] + np.arange(size)

    def access(self, name, modifiers, operands):
        size = int(modifiers[-1][1:]) // 8
        if name == "st":
            values = self.read("{" + operands[1].strip("{}") + "}")
            data, places = self.places(operands[0], size * len(values))
            data[places] = np.stack(values, 1).astype(f"u{size}").view(np.uint8)
        elif modifiers[0].startswith("param"):
            self.write(operands[0], [self.parameters.index(operands[1]) + 1 << SPACING])
        else:
            data, places = self.places(operands[1], size * len(operands[0].split(",")))
            self.write(operands[0], read_as(data[places].view(f"u{size}").T, modifiers[-1]))

    def execute(self, name, modifiers, operands):
        if "sync" in modifiers:
            by_warp = self.active.reshape(-1, 32)
            assert (by_warp == by_warp[:, :1]).all(), f"a part of a warp reaches {name}"
        if name in ("fence", "bar", "elect"):  # of a kernel's preamble, and unused
            return
        if name == "prefetch":
            self.places(operands[0], 1)
        elif name in ("ld", "st"):
            self.access(name, modifiers, operands)
        elif name == "mma":
            self.write(operands[0], mma(*map(self.read, operands[1:])))
        elif name == "shfl":
            assert modifiers[1] == "idx" and operands[3] == "31"
            x, lane = (self.read(operand).reshape(-1, 32) for operand in operands[1:3])
            self.write(operands[0], [np.take_along_axis(x, lane & 31, 1).ravel()])
        elif name == "mov" and "{" in operands[0]:
            width = int(modifiers[0][1:]) // len(operands[0].split(","))
            starts = range(0, int(modifiers[0][1:]), width)
            self.write(operands[0], [self.read(operands[1]) >> start for start in starts])
        elif name == "mov" and "{" in operands[1]:
            width = int(modifiers[0][1:]) // len(parts := self.read(operands[1]))
            fields = (read_as(x, f"u{width}") << width * i for i, x in enumerate(parts))
            self.write(operands[0], [sum(fields)])
        else:
            self.write(operands[0], [arithmetic(name, modifiers, [*map(self.read, operands[1:])])])

    def run(self, text):
        body = re.sub(r"//.*|^\s*\.(loc|reg|pragma).*", "", text, flags=re.M)
        body = body[body.index("\n{") + 2 : body.index("\n}")]
        statements = re.findall(r"\$\w+(?=:)|[@a-z][^;]*(?=;)", body)
        sources = dict(re.findall(r"(?:cvta|ld\.param)\S*\s+(\S+), (\S+);", body))
        marks = re.findall(r"prefetch\S* \[(\S+)\]", body)[: len(self.memory)]
        self.parameters = [sources[sources[mark]] for mark in marks]
        counters = np.zeros(len(self.registers["%tid.x"]), int)
        while (at := counters.min()) < len(statements):
            self.active = counters == at
            counters[self.active] += 1
            match = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([a-z]\S*)\s*(.*)", statements[at], re.S)
            if not match:  # a label
                continue
            negated, guard, opcode, rest = match.groups()
            if guard:
                self.active &= self.registers[guard] & 1 != bool(negated)
            name, *modifiers = opcode.split(".")
            if name in ("bra", "ret"):
                counters[self.active] = statements.index(rest) if rest else len(statements)
            elif self.active.any():
                with np.errstate(all="ignore"):
                    self.execute(
                        name, modifiers, re.findall(r"\{.*?\}|[^,]+", "".join(rest.split()))
                    )


def launch(kernel, inputs, outputs, *, name, **grid):
    """In place of `threads.launch`."""

    def in_order(*refs, **place):
        """The compiler shuffles the parameters. These prefetches show which is which."""
        for ref in jax.tree.leaves(refs):
            memory.prefetch(ref, [0] * ref.ndim)
        kernel(*refs, **place)

    real = functools.partial(threads.launch, in_order, outputs=outputs, name=name, **grid)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        dump = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_PTX": "1"}
        stack.enter_context(mock.patch.dict(os.environ, dump))
        compile_for("h100", real, inputs)
        [text] = (path.read_text() for path in Path(folder).glob("*.ptx"))
    shapes, structure = jax.tree.flatten(outputs)

    def run(*arrays):
        unwritten = [np.full(x.shape, np.nan, x.dtype) for x in shapes]
        machine = Machine([*arrays, *unwritten], tuple(grid.values()))
        machine.run(text)
        written = zip(machine.memory[len(arrays) :], shapes, strict=True)
        return [data.view(x.dtype).reshape(x.shape) for data, x in written]

    return structure.unflatten(jax.pure_callback(run, shapes, *jax.tree.leaves(inputs)))
