import dataclasses
import importlib.metadata

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import random_calm, reference, relative_error

import calm_jax
from calm_jax import DiffusionHeadConfig, FlowHeadConfig, Posterior
from calm_jax.heads import HEADS
from calm_jax.train.config import load_config

TOKENS = np.random.default_rng(0).integers(99, size=(2, 16))


@pytest.mark.parametrize("name", ["flow-k4", "diffusion-k4"])
def test_traces(name):
    trace, model = np.load(reference(name) / "trace.npz"), calm_jax.load(reference(name) / "calm")
    head, hidden, time = model.model.head, trace["hidden"].reshape(14, -1), trace["loss_t"]
    whole, noise = time, trace["sample_start"]
    if name == "flow-k4":
        whole = (time * 1000).astype(int)
    else:
        time = (whole + 0.5) / 1000
        noise = jnp.concatenate([noise[None], trace["sample_step_noise"]]).__getitem__

    @jax.jit
    def compute():
        return {
            "hidden": model.model(trace["tokens"]),
            "net_out": head.net(trace["net_x"], whole, head.net.state_in(hidden)),
            "position_loss": head.loss_at(hidden, trace["loss_target"], time, trace["loss_noise"]),
            "sample_out": head(hidden, noise),
        }

    with jax.default_matmul_precision("highest"):
        for key, value in compute().items():
            assert relative_error(value, trace[key]) < 1e-4, key


@pytest.mark.parametrize(
    "config",
    [FlowHeadConfig(blocks=1, solver="euler", sampling_steps=40), DiffusionHeadConfig(blocks=1)],
    ids=["flow", "diffusion"],
)
def test_a_head_learns_a_gaussian_for_each_state(config):
    hidden, mean = jnp.tile(4 * jnp.eye(2, 32), (8, 1)), jnp.tile(jnp.array([[1.0], [-1]]), (8, 2))
    target = Posterior(mean, jnp.full_like(mean, np.log(0.5)))
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, 600))

    @jax.jit
    def learn_and_sample(key):
        def step(state, key):
            gradient = jax.grad(lambda head: head.loss(hidden, target, key).mean())(state[0])
            updates, moments = optimizer.update(gradient, state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        head = config.build(32, 2, rngs=nnx.Rngs(0))
        (head, _), _ = jax.lax.scan(step, (head, optimizer.init(head)), jax.random.split(key, 600))
        return head.sample(hidden[:2], key, 500)

    low, middle, high = np.percentile(learn_and_sample(jax.random.key(0)), [16, 50, 84], axis=0)
    np.testing.assert_allclose(middle, mean[:2], atol=0.15)
    np.testing.assert_allclose((high - low) / 2, 0.5, atol=0.1)


def test_sampling_steps_are_an_option():
    folder = reference("flow-k4") / "calm"
    assert calm_jax.load(folder, sampling_steps=2).model.head.config.sampling_steps == 2
    with pytest.raises(calm_jax.InputError, match="flow, diffusion or logit"):
        calm_jax.load(reference("energy-k2-gqa") / "calm", sampling_steps=2)


def test_a_preset_takes_another_head_and_its_keys():
    head = load_config("calm-m", ["head.kind=flow", "solver=euler"]).model.head
    assert head == FlowHeadConfig(solver="euler")


def test_an_installed_package_can_offer_a_head(monkeypatch):
    point = importlib.metadata.EntryPoint("theirs", "calm_jax:FlowHeadConfig", "calm_jax.heads")
    monkeypatch.setattr(HEADS, "_offered", lambda: importlib.metadata.EntryPoints([point]))
    assert load_config("tiny-paper-calm", ["head.kind=theirs"]).model.head == FlowHeadConfig(
        blocks=2
    )


def test_input_modes():
    both = random_calm(input="sum")

    def alone(mode):
        model = nnx.clone(both)
        model.config = dataclasses.replace(both.config, input=mode)
        return jax.jit(type(model).embed)(model, TOKENS)

    continuous = alone("continuous")
    projected = jax.jit(lambda m: m.projector(m.autoencoder.encode(TOKENS).mean))(both)
    assert relative_error(continuous, projected) < 1e-5
    assert relative_error(alone("sum"), continuous + alone("discrete")) < 1e-5

    model = random_calm(input="continuous")
    gradients = jax.jit(jax.grad(lambda m: m.loss(TOKENS, jax.random.key(0)).sum()))(model)
    assert not hasattr(model, "embedding")
    assert all(map(np.any, jax.tree.leaves(gradients.projector)))
    assert not any(map(np.any, jax.tree.leaves(gradients.autoencoder)))
