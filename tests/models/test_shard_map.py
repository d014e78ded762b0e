"""The public functions inside a user's own `shard_map`, on two simulated devices."""

import pytest
from helpers import ROOT, python

pytestmark = pytest.mark.distributed

IN_SHARD_MAP = """
import dataclasses, sys
from flax import nnx
import jax, jax.numpy as jnp, numpy as np
sys.path.insert(0, sys.argv[1])
from helpers import random_block, random_calm, random_transformer
import calm_jax

model, key = random_calm(vocab_size=5000), jax.random.key(0)
normal = np.random.default_rng(0).normal
tokens = jax.random.randint(key, (4, 16), 0, 90)
batch = calm_jax.TrainingBatch(tokens, jnp.ones_like(tokens, bool), jnp.arange(4))
arrays = jax.tree.map(jnp.float32, (normal(size=(4, 3, 8)), normal(size=(2, 4, 40, 2, 16))))
noise, keys = jnp.float32(normal(size=(5, 8))), jax.random.split(key, 4)

def rows(batch, samples, k, v, keys):
    energy = lambda x: calm_jax.energy_loss(x.swapaxes(0, 1), x[:, 0], x[:, 1] / 9, noise).sum()
    coins = lambda key, n: jax.random.bernoulli(key, 0.7, (n, 2))
    samplers = calm_jax.sample_batch, calm_jax.sample_by_token, calm_jax.sample_exact
    long = calm_jax.PagedCache.from_dense(*(jnp.tile(x, (1, 5, 1, 1)) for x in (k, v)))
    blocks = batch.tokens.reshape(-1, 4, 4)
    return (
        jax.grad(energy)(samples),
        calm_jax.paged_attention(k[:, 0], *calm_jax.PagedCache.from_dense(k, v, kv="k4v4")),
        calm_jax.paged_attention(k[:, 0], *long, implementation="xla"),
        [jax.vmap(lambda key: sample(coins, key, 0.5).value)(keys) for sample in samplers],
        calm_jax.brier(jnp.stack([blocks, blocks % 7]), blocks),
        model.autoencoder.decode(model.autoencoder.encode(batch.tokens).mean),
    )

def gradient(model, batch, mean=lambda x: x):
    return jax.value_and_grad(lambda m: mean(calm_jax.training_loss(m, batch, key)))(model)

mesh = jax.make_mesh((2,), ("mine",), axis_types=(jax.sharding.AxisType.Auto,))
split, whole, inputs = jax.P("mine"), jax.P(), (batch, arrays[0], *arrays[1], keys)
mapped = jax.shard_map(rows, mesh=mesh, in_specs=split, out_specs=split)
summed = jax.shard_map(
    lambda m, b: gradient(m, b, lambda x: jax.lax.pmean(x, "mine")),
    mesh=mesh, in_specs=(whole, split), out_specs=whole,
)
found = jax.jit(mapped)(*inputs), jax.jit(summed)(model, batch)
expected = jax.jit(rows)(*inputs), jax.jit(gradient)(model, batch)
jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), found, expected)

# The other models are only traced, since it is tracing that checks what varies over the mesh.
heads = calm_jax.FlowHeadConfig(), calm_jax.DiffusionHeadConfig()
per_token = dataclasses.replace(model.autoencoder.config, per_token=True)
logit = {"head": calm_jax.LogitHeadConfig(), "first_token": True, "token_loss": 1.0}
def built(frozen, **keys):
    options = lambda: {"dtype": "float32", "rngs": nnx.Rngs(0)}
    config = dataclasses.replace(model.config, **keys)
    return jax.eval_shape(lambda: config.build(frozen.build(**options()), **options()))
others = [built(model.autoencoder.config, head=head) for head in heads]
others.append(built(per_token, **logit))
for other in model.autoencoder, random_block(), random_transformer(), *others:
    jax.eval_shape(summed, other, batch)
for other in model, random_block(), random_transformer(), *others:
    draw = lambda m, tokens: m.draw(m.extend(m.empty_caches(2, 16), tokens)[0], key, 1)[0]
    mapped = jax.shard_map(draw, mesh=mesh, in_specs=(whole, split), out_specs=split)
    jax.eval_shape(mapped, other, tokens)
"""


def test_public_functions_inside_a_users_shard_map():
    python("-c", IN_SHARD_MAP, ROOT / "tests", devices=2)
