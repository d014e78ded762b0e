"""Starts a run's folder, or checks that it holds the run that is being asked for."""

import datetime
import importlib.metadata
import platform
import time
import uuid

import jax
import numpy as np
import yaml

from calm_jax import __version__
from calm_jax._store.digests import running_digest
from calm_jax._store.manifests import file_sums
from calm_jax._store.storage import names_in, require_empty, write_atomically
from calm_jax._util.config import flatten, from_dict
from calm_jax._util.paths import Path, is_file
from calm_jax._util.types import JsonObject
from calm_jax.core.hosts import on_every_host, on_leader
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.io.checkpoints import latest_step, saved_steps
from calm_jax.io.run import CHECKPOINTS, CONFIG, MANIFEST, PREPARED_PREFIX
from calm_jax.models import Model
from calm_jax.models.teacher import Teacher
from calm_jax.train.config import TrainConfig
from calm_jax.train.resuming import DECAY, FREE_KEYS, read_manifest
from calm_jax.train.start import GivenWeights
from calm_jax.train.teaching import trained_temperature

_PATIENCE = 5.0  # seconds for a new file to show on a network file system


def require_shared(out: Path) -> None:
    """Refuses hosts that see different folders at `out`, which would each hold part of a save."""
    if jax.process_count() == 1:
        return

    def leave_mark() -> str:
        for name in names_in(out):
            if name.startswith(".shared-"):  # of a killed job
                (out / name).unlink()
        name = f".shared-{uuid.uuid4().hex}"
        write_atomically(out / name, "")
        return name

    def sees_mark() -> bool:
        deadline = time.monotonic() + _PATIENCE
        while not is_file(mark) and time.monotonic() < deadline:
            time.sleep(0.5)
        return is_file(mark)

    mark = out / on_leader(leave_mark)
    blind = [host for host, seen in enumerate(on_every_host(sees_mark)) if not seen]
    on_leader(mark.unlink)
    if blind:
        raise InputError(
            f"The hosts do not share {out}: process {blind[0]} cannot see what process 0 writes "
            "there. Give `out` a bucket or a folder on a shared file system."
        )


def describe_run(
    config: TrainConfig, data: Mixture, start: GivenWeights, preset: str | None = None
) -> JsonObject:
    return {
        "id": uuid.uuid4().hex,
        "preset": preset,
        "config": config.to_dict(),
        "kept": [],
        "data": [
            {"path": str(corpus.folder), "sha256": corpus.train.sha256, "share": round(share, 9)}
            for corpus, share in zip(data.corpora, data.shares, strict=True)
        ],
        "autoencoder": None if start.autoencoder is None else _describe(start.autoencoder),
        "init": None if start.model is None else _describe(start.model),
        "teacher": _describe_teacher(start.teacher, config),
        "files": file_sums(data.tokenizer.files()),
        "provenance": [_provenance(config)],
    }


def check_run(out: Path, manifest: JsonObject) -> int:
    """Refuses a folder that holds anything else, and returns the steps already done."""
    step = latest_step(out / CHECKPOINTS) or 0
    if not MANIFEST.is_in(out):
        require_empty(out, "run", ours=(PREPARED_PREFIX,))
        return step
    changes = _changes(MANIFEST.read(out), manifest, step) if step else []
    if changes:
        raise InputError(
            f"{out} holds another run: {'; '.join(changes)}. "
            f"Repeat its settings, which {out / CONFIG} holds, or choose another `out`."
        )
    return step


def open_run(
    out: Path, config: TrainConfig, data: Mixture, start: GivenWeights, preset: str | None
) -> int:
    """Records the run in `out`, which the caller has locked, and returns the steps already done."""
    manifest = describe_run(config, data, start, preset)
    step = check_run(out, manifest)
    if step:
        stored = read_manifest(out)
        past = {
            "id": stored["id"],
            "preset": stored["preset"],
            "kept": _kept_so_far(out, stored),
            "provenance": stored["provenance"] + manifest["provenance"],
        }
        manifest = stored | manifest | past
        if step >= config.steps:  # nothing is trained, but a damaged tokenizer is mended
            manifest = stored | {"files": manifest["files"]}
            config = from_dict(TrainConfig, stored["config"])
    MANIFEST.write(out, manifest)
    write_atomically(out / CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False))
    data.tokenizer.save(out)
    return step


def kept_steps(out: Path) -> list[int]:
    """The checkpoints that an earlier start of the run kept for good."""
    return read_manifest(out)["kept"]


def _kept_so_far(out: Path, stored: JsonObject) -> list[int]:
    every = stored["config"]["keep_every"]
    saved = reversed(saved_steps(out / CHECKPOINTS))
    return [step for step in saved if step in stored["kept"] or (every and step % every == 0)]


def _changes(stored: JsonObject, wanted: JsonObject, step: int) -> list[str]:
    # Parsing gives the keys of later releases their defaults.
    old = flatten(from_dict(TrainConfig, stored["config"]).to_dict())
    new = flatten(wanted["config"])
    free = FREE_KEYS if step < new["steps"] else FREE_KEYS - {DECAY}  # which only new steps follow
    changes = [
        f"{key} was {old[key]} and is now {new[key]}"
        for key in old
        if key in new and key not in free and old[key] != new[key]
    ]
    identities = {
        "`data` or `mix`": lambda run: [(part["sha256"], part["share"]) for part in run["data"]],
        "`autoencoder` (which may be RUN/checkpoints/STEP)": lambda run: (
            run["autoencoder"] and run["autoencoder"]["sha256"]
        ),
        "`init`": lambda run: run["init"] and run["init"]["sha256"],
        "`teacher`": lambda run: run.get("teacher") and run["teacher"]["sha256"],
    }
    return changes + [
        f"its {option} was different"
        for option, of in identities.items()
        if of(stored) != of(wanted)
    ]


def _describe_teacher(teacher: Teacher | None, config: TrainConfig) -> JsonObject | None:
    if teacher is None:
        return None
    return _describe(teacher.model) | {"temperature": trained_temperature(teacher, config)}


def _describe(model: Model) -> JsonObject:
    digest = running_digest()
    for leaf in jax.tree.leaves(model):
        digest.update(np.asarray(leaf).tobytes())
    return {"config": model.config.to_dict(), "sha256": digest.hexdigest()}


def _provenance(config: TrainConfig) -> JsonObject:
    libraries = {n: importlib.metadata.version(n) for n in ("jax", "flax", "optax", "grain")}
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "versions": {"calm-jax": __version__, "python": platform.python_version(), **libraries},
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "processes": jax.process_count(),
        "steps": config.steps,
        "decay_until": config.optimizer.decay_until,
    }
