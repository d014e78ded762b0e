"""The manifests of training runs."""

from calm_jax._util.types import JsonObject

# Releases 1 and 2 gave these names to other recipes, or derived other sizes from them.
_CHANGED_PRESETS = [
    "tiny-autoencoder",
    "tiny-calm",
    "tiny-transformer",
    "hour-autoencoder",
    "hour-calm",
    "day-autoencoder",
    "day-calm",
]


def upgrade_run(manifest: JsonObject) -> JsonObject:
    """Adds what those releases did not record, in place.

    They stored a run's config, and not its preset's name. Today's recipes cannot show whether the
    run began under one of the `possible_presets`, so each of those that has its kind resumes it.
    """
    if "preset" not in manifest:
        manifest.update(preset=None, possible_presets=_CHANGED_PRESETS, kept=[])
    return manifest
