"""What the migrations of sweeps and of studies share."""

from calm_jax._util.types import JsonObject

RELEASE = 3

# What the first release meant by these presets has another name today.
FIRST_RECIPES = {
    "tiny-autoencoder": "tiny-flow-autoencoder",
    "tiny-calm": "tiny-flow-calm",
    "tiny-transformer": "tiny-study-transformer",
}


def new_manifest() -> JsonObject:
    return {"release": RELEASE}


def release_of(manifest: JsonObject) -> int:
    """The release that began a sweep or a study."""
    return manifest.get("release") or manifest.get("presets", 1)
