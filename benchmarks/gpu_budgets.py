"""Counts what CUDA's compiler makes of a decoding step for an H100. It needs no card.

python benchmarks/gpu_budgets.py

It prints one JSON object. Install the `cuda` extra and `nvidia-cuda-nvdisasm` first.
"""

import functools
import importlib.metadata
import json
import math
import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from chips import abstract_code, compile_batch, compile_for, for_decoding, mesh_of

from calm_jax import BackboneConfig, PagedCache, TransformerConfig, paged_attention
from calm_jax.decode.sampler import Sampler
from calm_jax.io.stored import abstract_model
from calm_jax.kernels.packed_matmul import gpu as product_kernel
from calm_jax.kernels.packed_matmul import packed_matmul
from calm_jax.kernels.packed_matmul.code import STEP
from calm_jax.kernels.packed_matmul.gpu_codes import OWN_OUTPUTS
from calm_jax.kernels.paged_attention import gpu as attention_kernel
from calm_jax.kernels.paged_attention.pages import PAGE
from calm_jax.kernels.warps.threads import LANES, MEMBERS, THREADS

CARD = "h100"


class Instructions(NamedTuple):
    """Of one thread."""

    in_loop: int
    outside: int


class Step(NamedTuple):
    kernels: int
    loops: int


def count_instructions(assembly: str) -> Instructions:
    """The loop is the one that uses the tensor cores."""
    labels, operations, loops = {}, [], []
    for line in assembly.splitlines():
        label = re.match(r"\s*(\.L_\w+):", line)
        operation = re.search(r"\*/\s+(?:@!?U?P\w+ )?([A-Z]\w*)[ .;]", line)
        if label:
            labels[label[1]] = len(operations)
        elif operation:
            operations.append(operation[1])
            target = re.search(r"BRA.*\((\.L_\w+)\)", line)
            if target and target[1] in labels:
                loops.append(operations[labels[target[1]] :])
    in_loop = sum(len(loop) for loop in loops if "HMMA" in loop)
    return Instructions(in_loop, len(operations) - operations.count("NOP") - in_loop)


def instructions_per_number(
    kernel: ModuleType, function: Callable[..., Any], *arguments: Any, numbers: int, per_turn: int
) -> float:
    """What all threads of all the kernel's launches run, over the `numbers` that they read.

    A thread reads `per_turn` of them in each turn of its loop.
    """
    with tempfile.TemporaryDirectory() as folder:
        dump = {"MOSAIC_GPU_DUMP_TO": folder, "MOSAIC_GPU_DUMP_SASS": "1"}
        with (
            mock.patch.dict(os.environ, dump),
            mock.patch.object(kernel, "launch", wraps=kernel.launch) as launch,
            jax.set_mesh(mesh_of(CARD)),
        ):
            compile_for(CARD, function, *arguments)
        dumps = Path(folder).glob("*.sass_ctrl")
        counts = [count_instructions(path.read_text()) for path in dumps]
    # A cache's exact window has a second launch, which is too short to have a loop.
    counts.sort(reverse=True)
    assert counts[0].in_loop, "The kernel does not use the tensor cores."
    total = numbers * counts[0].in_loop / per_turn
    for count, call in zip(counts, launch.call_args_list, strict=True):
        blocks = math.prod(size for size in call.kwargs.values() if isinstance(size, int))
        total += count.outside * blocks * THREADS
    return round(total / numbers, 2)


def attention(kv: str) -> float:
    """64 sequences of 4,096 positions, with 6 queries to each of 2 KV heads."""
    size = 128
    keys = jax.ShapeDtypeStruct((64, 4096, 2, size), jnp.bfloat16)
    cache = jax.eval_shape(functools.partial(PagedCache.from_dense, kv=kv), keys, keys)
    queries = jax.ShapeDtypeStruct((64, 12, size), jnp.bfloat16)
    reads = {"numbers": 2 * keys.size, "per_turn": 2 * PAGE * size // LANES}
    return instructions_per_number(attention_kernel, paged_attention, queries, *cache, **reads)


def product(bits: int | str) -> float:
    """One row by a matrix of 4,096 × 14,336."""
    x, code = jax.ShapeDtypeStruct((1, 4096), jnp.bfloat16), abstract_code(bits, 4096, 14336)
    reads = {"numbers": math.prod(code.shape), "per_turn": STEP * OWN_OUTPUTS // MEMBERS}
    return instructions_per_number(product_kernel, packed_matmul, x, code, **reads)


def step(layers: int) -> Step:
    """64 attempts with top-p, on a model of Qwen2.5-1.5B's widths."""
    widths = {"width": 1536, "feed_forward": 8960, "heads": 12, "kv_heads": 2}
    backbone = BackboneConfig(layers=layers, **widths, max_positions=16384, qkv_bias=True)
    config = TransformerConfig(vocab_size=151936, backbone=backbone)
    model = for_decoding(abstract_model(config, None, jnp.bfloat16), jnp.bfloat16)
    sampler = Sampler(temperature=0.6, top_p=0.95)
    batch = compile_batch(CARD, model, sampler, slots=64, kv="exact", new_blocks=2048)
    text = batch._decode.as_text()
    computations = dict(re.findall(r"^%?([\w.\-]+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))
    in_loops = set(re.findall(r"(?:body|condition)=%?([\w.\-]+)", text))
    launches = [re.findall(r" (?:fusion|custom-call|copy)\(", computations[x]) for x in in_loops]
    return Step(kernels=sum(map(len, launches)), loops=text.count(" while("))


def main() -> None:
    package = importlib.metadata.distribution("nvidia-cuda-nvdisasm")
    [nvdisasm] = (file.locate() for file in package.files if file.name == "nvdisasm")
    os.environ["PATH"] += f"{os.pathsep}{nvdisasm.parent}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # a cached program is not dumped

    one, three = step(layers=1), step(layers=3)
    per_layer = (three.kernels - one.kernels) / 2
    counts = {
        "attention_exact": attention("exact"),
        "attention_k4v2": attention("k4v2"),
        "product_4_bits": product(4),
        "product_lossless": product("lossless"),
        "kernels_per_layer": per_layer,
        "kernels_beside": one.kernels - per_layer,
        "loops": three.loops,
    }
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
