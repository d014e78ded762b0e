"""Compiles with the real TPU compiler, which needs no TPU. Run by `make test-tpu-compiler`."""

import importlib.util
import math
import os
import re

import jax
import pytest

from calm_jax import AutoencoderConfig, energy_loss
from calm_jax.core.mesh import make_mesh
from calm_jax.plan.chips import Topology
from calm_jax.plan.memory import compiled_bytes
from calm_jax.train.config import load_config
from calm_jax.train.plan import Planner, _tpu_devices

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs libtpu: make test-tpu-compiler"
)


@pytest.mark.parametrize("topology", ["v4-8", "v5e-4", "v6e-4"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("n", "positions", "m", "size"), [(8, 2048, 100, 128), (3, 19, 5, 20), (12, 999, 200, 256)]
)
def test_energy_loss(topology, shared, n, positions, m, size):
    mesh = make_mesh(devices=_tpu_devices(Topology.parse(topology)))
    noise = (m, size) if shared else (m, positions, size)
    shapes = (n, positions, size), (positions, size), (positions, size), noise
    arrays = [
        jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, jax.P()))
        for shape in shapes
    ]

    def total(*arrays):
        return energy_loss(*arrays, 1.5, implementation="tpu").sum()

    for function in total, jax.grad(total, (0, 1, 2)):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            assert "tpu_custom_call" in jax.jit(function).lower(*arrays).compile().as_text()


slow = pytest.mark.skipif(
    not os.environ.get("CALM_TEST_ALL_PODS"), reason="takes minutes: set CALM_TEST_ALL_PODS=1"
)

_COLLECTIVE = re.compile(r"= (.+?) (all-gather|all-to-all)(?:-start)?\(")


@pytest.mark.parametrize(
    ("preset", "topology"),
    [
        ("autoencoder", "v5e-256"),
        ("calm-m", "v5e-256"),
        pytest.param("calm-xl", "v5e-256", marks=slow),
        pytest.param("calm-m", "v6e-64", marks=slow),
        pytest.param("calm-m", "2xv5e-64", marks=slow),
    ],
)
def test_whole_step_at_the_papers_batch(preset, topology):
    config, chips = load_config(preset), Topology.parse(topology)
    planner = Planner(config, None if preset == "autoencoder" else AutoencoderConfig(), chips)
    layout = planner.suggest(None)
    compiled = planner.compile(layout)
    peak, text = compiled_bytes(compiled), compiled.as_text()
    print(f"{layout.spec}: {peak / 2**30:.2f} GiB, estimated {layout.bytes / 2**30:.2f}")
    assert peak < chips.chip.memory
    assert layout.bytes == pytest.approx(peak, rel=0.2)
    if preset != "autoencoder":
        assert "energy_loss" in text and "splash" in text

    # Nothing but weights may be gathered, and the vocabulary appears in the embeddings alone.
    weights = {x.shape[-2:] for x in jax.tree.leaves(planner.state.model)}
    for result, _ in _COLLECTIVE.findall(text):
        largest = max(shapes(result), key=math.prod)
        assert math.prod(largest) in {math.prod(shape) for shape in weights}, result
    with_vocabulary = {shape for shape in shapes(text) if 128_257 in shape}
    assert max(map(math.prod, with_vocabulary)) == max(map(math.prod, weights))


def shapes(text):
    return [tuple(map(int, found.split(","))) for found in re.findall(r"\w\[([\d,]+)\]", text)]
