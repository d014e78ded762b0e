"""Reads the model in a run folder."""

from pathlib import Path

import jax
import jax.numpy as jnp

from calm_jax.config import from_dict
from calm_jax.core.mesh import make_mesh, sharding
from calm_jax.core.trees import named_arrays
from calm_jax.errors import InputError
from calm_jax.io.stored import Stored, abstract_model
from calm_jax.models import MODELS, AutoencoderConfig
from calm_jax.storage import Manifest

MANIFEST = Manifest("calm-run.json", version=1)
CHECKPOINTS, METRICS, EVENTS, CONFIG = "checkpoints", "metrics.jsonl", "tensorboard", "config.yaml"


def read_run(folder: Path) -> Stored:
    from calm_jax.io import checkpoints  # Orbax takes a second to import

    manifest = MANIFEST.read(folder)
    step = checkpoints.latest_step(folder / CHECKPOINTS)
    if step is None:
        raise InputError(f"The run {folder} has no checkpoint yet. Let `calm train` reach one.")
    model = manifest["config"]["model"]
    config = from_dict(MODELS[model["kind"]], model)
    frozen = manifest["autoencoder"]
    autoencoder = from_dict(AutoencoderConfig, frozen["config"]) if frozen else None
    on_host = sharding(make_mesh(devices=jax.local_devices(backend="cpu")[:1]))
    template = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=on_host),
        named_arrays(abstract_model(config, autoencoder, jnp.float32)),
    )
    arrays = jax.device_get(checkpoints.restore(folder / CHECKPOINTS, step, "model", template))
    return Stored(config, autoencoder, arrays, manifest["config"]["data"]["window"])
