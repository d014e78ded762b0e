"""What the compiler sets aside while a compressed model generates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from calm_jax import BackboneConfig, TransformerConfig
from calm_jax.cache import CacheFormat
from calm_jax.compress.rounding import LowBitFormat, round_to_nearest
from calm_jax.core.trees import count_elements, named_arrays
from calm_jax.decode.loop import LoopRules
from calm_jax.decode.sampler import Sampler
from calm_jax.decode.scheduler import Request, Scheduler
from calm_jax.io.stored import with_weights
from calm_jax.kernels.packed_matmul import xla
from calm_jax.weights import Lossless
from calm_jax.weights.dfloat11 import Stream

ENCODERS = {
    "lossless": Lossless.encode,
    "dfloat11": lambda matrix: Stream.encode([matrix.T]).split([matrix.T.shape])[0].T,
    "low-bit": lambda matrix: round_to_nearest(matrix, LowBitFormat()),
}


@pytest.mark.parametrize("method", ENCODERS)
def test_temporaries_stay_under_one_expanded_layer(method, monkeypatch):
    backbone = BackboneConfig(layers=1, width=256, feed_forward=256, heads=4)
    config = TransformerConfig(vocab_size=8192, tied=True, backbone=backbone)
    model = jax.eval_shape(lambda: config.build(dtype="float32", rngs=nnx.Rngs(0)).unstacked())
    layer_bytes, rng = 4 * count_elements(model.backbone.layers[0]), np.random.default_rng(0)
    matrix, table = (rng.normal(size=(256, n)).astype(jnp.bfloat16) for n in (256, 8192))
    weight = ENCODERS[method](matrix)
    arrays = {
        name: weight if like.ndim == 2 else np.ones(like.shape, np.float32)
        for name, like in named_arrays(model).items()
    }
    # Even compressed, the table is larger than a layer, so one copy of it would show.
    model = with_weights(model, arrays | {"embedding.weight": ENCODERS[method](table).T})
    monkeypatch.setattr(xla, "_CPU_SLAB", 2**16)  # in proportion to so small a model
    requests = [Request((1, 2), np.zeros(2, np.uint32))] * 2
    options = {"new_blocks": 4, "slots": 2, "kv": CacheFormat.parse("exact")}
    scheduler = Scheduler(jax.device_put(model), requests, LoopRules(Sampler(), (0,)), **options)
    for program in scheduler.batch.programs:
        assert program.memory_analysis().temp_size_in_bytes < layer_bytes
