"""The folder of a sweep or a study. Each piece of work in it is named after what decides it."""

import re

from calm_jax._store.digests import json_digest
from calm_jax._store.manifests import Manifest
from calm_jax._store.migrations.experiments import new_manifest
from calm_jax._store.storage import make_folder, require_empty
from calm_jax._util.paths import Path
from calm_jax._util.progress import stderr
from calm_jax._util.types import Json, JsonObject


class CellStore:
    def __init__(self, out: Path, kind: str) -> None:
        """`kind` is "sweep" or "study"."""
        self.out = out
        self._kind = kind
        self._manifest = Manifest(f"calm-{kind}.json", version=1)

    def read(self) -> JsonObject:
        """Its manifest, or the one that it would begin with."""
        return self._manifest.read(self.out) if self._manifest.is_in(self.out) else new_manifest()

    def write(self, manifest: JsonObject) -> None:
        self._manifest.write(self.out, manifest)

    def open(self) -> JsonObject:
        """Begins it, unless it has begun, and gives its manifest."""
        if not self._manifest.is_in(self.out):
            require_empty(self.out, self._kind, ours=(self._manifest.name,))
            make_folder(self.out)
            self.write(new_manifest())
        return self.read()


def identity_digest(identity: Json) -> str:
    """An identity holds the settings that differ from their defaults, so a new one changes none."""
    return json_digest(identity, 10, sort_keys=True)


def folder_name(label: str, digest: str) -> str:
    slug = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:100]
    return f"{slug}-{digest}"


def announce_cell(number: int, count: int, name: str) -> None:
    stderr.print(f"{number}/{count}  {name}", style="bold")
