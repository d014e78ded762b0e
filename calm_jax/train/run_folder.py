"""Starts a run's folder, or checks that it holds the run that is being asked for."""

import datetime
import hashlib
import importlib.metadata
import platform
from pathlib import Path
from typing import Any

import jax
import numpy as np
import yaml

from calm_jax import __version__
from calm_jax.config import flatten, from_dict
from calm_jax.data.shards import Corpus
from calm_jax.errors import InputError
from calm_jax.io.checkpoints import latest_step
from calm_jax.io.run import CHECKPOINTS, CONFIG, MANIFEST
from calm_jax.models import Autoencoder
from calm_jax.storage import require_empty, write_atomically
from calm_jax.train.config import TrainConfig

# Changing these leaves every step's result as it was, up to rounding.
_FREE_KEYS = {"steps", "log_every", "checkpoint_every", "model.head.kernel"}


def open_run(
    out: Path, config: TrainConfig, corpus: Corpus, autoencoder: Autoencoder | None
) -> int:
    """Records the run in `out`, which the caller has locked, and returns the steps already done."""
    manifest: dict[str, Any] = {
        "config": config.to_dict(),
        "data": {"path": str(corpus.folder), "sha256": corpus.train.sha256},
        "autoencoder": autoencoder and _describe(autoencoder),
        "provenance": [_provenance()],
    }
    step = latest_step(out / CHECKPOINTS) or 0
    if not MANIFEST.is_in(out):
        require_empty(out, "run")
    elif step:
        stored = MANIFEST.read(out)
        if changes := _changes(stored, manifest):
            raise InputError(
                f"{out} holds another run: {'; '.join(changes)}. "
                "Repeat its settings to resume it, or choose another --out."
            )
        if step >= config.steps:
            return step
        manifest["provenance"] = stored["provenance"] + manifest["provenance"]
    MANIFEST.write(out, manifest)
    write_atomically(out / CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False))
    corpus.tokenizer.save(out)
    return step


def _changes(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    # Parsing gives the keys of later releases their defaults.
    old, new = (
        flatten(from_dict(TrainConfig, stored["config"]).to_dict()),
        flatten(wanted["config"]),
    )
    changes = [
        f"{key} was {old[key]} and is now {new[key]}"
        for key in old
        if key in new and key not in _FREE_KEYS and old[key] != new[key]
    ]
    for part in "data", "autoencoder":
        if stored[part] and wanted[part] and stored[part]["sha256"] != wanted[part]["sha256"]:
            changes.append(f"its --{part} was different")
    return changes


def _describe(autoencoder: Autoencoder) -> dict[str, Any]:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(autoencoder):
        digest.update(np.asarray(leaf).tobytes())
    return {"config": autoencoder.config.to_dict(), "sha256": digest.hexdigest()}


def _provenance() -> dict[str, Any]:
    libraries = {
        name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "grain")
    }
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"calm-jax": __version__, "python": platform.python_version(), **libraries},
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
    }
