"""Stored models.

Their configs and arrays need no change: each key that a later release added has a default that
builds the earlier model, and arrays keep their names.
"""

from calm_jax._util.paths import Path, is_folder


def lacks_sums(sums: Path) -> bool:
    """Release 1 wrote no sums into a checkpoint, so its arrays are taken as they are."""
    return not is_folder(sums)
