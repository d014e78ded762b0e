"""What the migrations of sweeps and of studies share."""

from calm_jax._util.types import JsonObject

RELEASE = 3

# What the first release meant by these presets has another name today.
FIRST_RECIPES = {
    "tiny-autoencoder": "tiny-autoencoder-v1",
    "tiny-calm": "tiny-calm-v1",
    "tiny-transformer": "tiny-transformer-v1",
}


def new_manifest() -> JsonObject:
    return {"release": RELEASE}


def release_of(manifest: JsonObject) -> int:
    """The release that began a sweep or a study."""
    return manifest.get("release") or manifest.get("presets", 1)
