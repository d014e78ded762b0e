"""Compiles for TPUs and an H100 with their real compilers, which need no chip."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilers import needs_cuda, needs_libtpu
from flax import nnx

from benchmarks.chips import abstract_code, abstract_weight, compile_for, device
from calm_jax import BackboneConfig, TransformerConfig
from calm_jax.core.trees import HOST_MEMORY, count_elements
from calm_jax.kernels.packed_matmul import packed_matmul
from calm_jax.weights import Dense

CHIPS = [
    *(pytest.param(name, marks=needs_libtpu) for name in ("v5e", "v6e")),
    pytest.param("h100", marks=needs_cuda),
]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("bits", "rows", "inputs", "outputs"),
    [
        ("lossless", 1, 576, 1536),
        ("lossless", 16, 512, 128_257),
        ("lossless", 2048, 28_672, 8192),
        (2, 3, 64, 24),
        (3, 16, 2752, 1024),
        (4, 1, 4096, 4096),
        (4, 2048, 28_672, 8192),
        (8, 200, 576, 49_152),
    ],
)
def test_product(chip, bits, rows, inputs, outputs):
    name, call = ("gpu", "mosaic_gpu") if chip == "h100" else ("tpu", "tpu_custom_call")
    product = functools.partial(packed_matmul, implementation=name)
    for dtype in [jnp.bfloat16, jnp.float32][: 1 + (name == "tpu" and rows < 8)]:
        x = jax.ShapeDtypeStruct((rows, inputs), dtype)
        compiled = compile_for(chip, product, x, abstract_code(bits, inputs, outputs))
        assert call in compiled.as_text()


def llama(layers, vocab_size):
    """Layers of a model of 8 billion weights, and the bytes of one."""
    backbone = BackboneConfig(layers=layers, width=4096, feed_forward=14336, heads=32, kv_heads=8)
    config = TransformerConfig(vocab_size=vocab_size, tied=True, backbone=backbone)
    model = jax.eval_shape(lambda: config.build(dtype="bfloat16", rngs=nnx.Rngs(0)).unstacked())
    model = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, jnp.bfloat16), model)
    return model, 2 * count_elements(model.backbone.layers[0])


def compile_decoding(chip, model):
    def decode(model, tokens):
        def step(_, state):
            hidden, caches = model.extend(*state)
            return caches, model.logits(hidden).argmax(-1)

        return jax.lax.fori_loop(0, 8, step, (model.empty_caches(16, 8), tokens))[1]

    def placed(tree, memory):
        sharding = jax.NamedSharding(mesh, jax.P(), memory_kind=memory)
        return jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), tree
        )

    mesh = jax.sharding.Mesh([device(chip)], ("chip",))
    model, tokens = placed((model, np.zeros((16, 1), np.int32)), "device")
    if model.backbone.offloaded:
        model.backbone.layers = placed(model.backbone.layers, HOST_MEMORY)
    with jax.set_mesh(mesh):
        return jax.jit(decode).lower(model, tokens).compile()


@pytest.mark.parametrize("chip", CHIPS[::2])
@pytest.mark.parametrize("method", ["lossless", "dfloat11", 4])
def test_decoding_expands_less_than_a_layer(chip, method):
    model, layer_bytes = llama(layers=2, vocab_size=128_256)
    model.embedding.weight = nnx.data(abstract_weight(method, 4096, 128_256).T)
    model.backbone = jax.tree.map(
        lambda node: (
            abstract_weight(method, *node.value.shape) if isinstance(node, Dense) else node
        ),
        model.backbone,
        is_leaf=lambda node: isinstance(node, Dense),
    )
    temporaries = compile_decoding(chip, model).memory_analysis().temp_size_in_bytes
    assert temporaries < layer_bytes / 2  # less than any copy of the table, too


@needs_libtpu  # JAX drops the kinds of memory when it lowers for a GPU that is not attached
def test_offloading_never_holds_a_third_layer_and_copies_in_the_background():
    model, layer_bytes = llama(layers=4, vocab_size=1024)
    model.backbone.offloaded = True
    program = compile_decoding("v5e", model)
    memory = program.memory_analysis()
    assert memory.host_argument_size_in_bytes >= 4 * layer_bytes
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 3 * layer_bytes
    assert "copy-start" in program.as_text()
