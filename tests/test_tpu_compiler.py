"""Compiles with the real TPU compiler, which needs no TPU. Run by `make test-tpu-compiler`."""

import importlib.util

import jax
import pytest
from jax.experimental import topologies

from calm_jax import energy_loss
from calm_jax.core.mesh import make_mesh, sharding

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="needs libtpu: make test-tpu-compiler"
)


@pytest.mark.parametrize("topology", ["v4:2x2x1", "v5e:2x2", "v6e:2x2"])
@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("n", "positions", "m", "size"), [(8, 2048, 100, 128), (3, 19, 5, 20), (12, 999, 200, 256)]
)
def test_energy_loss(topology, shared, n, positions, m, size):
    mesh = make_mesh(devices=topologies.get_topology_desc(topology, "tpu").devices)
    noise = (m, size) if shared else (m, positions, size)
    shapes = (n, positions, size), (positions, size), (positions, size), noise
    arrays = [jax.ShapeDtypeStruct(shape, "float32", sharding=sharding(mesh)) for shape in shapes]

    def total(*arrays):
        return energy_loss(*arrays, 1.5, implementation="tpu").sum()

    for function in total, jax.grad(total, (0, 1, 2)):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            assert "tpu_custom_call" in jax.jit(function).lower(*arrays).compile().as_text()
