"""Tells whether files have changed, by their content."""

import hashlib

from calm_jax._util.paths import as_path, files_under, is_file, matching


def fingerprint(name: str) -> str:
    """Of a file, a folder or a glob, wherever it lies. Any other name stands for itself."""
    if not (found := [path] if (path := as_path(name)).exists() else matching(path)):
        return name
    files = [file for one in found for file in ([one] if is_file(one) else files_under(one))]
    digest = hashlib.sha256()
    for file in (file for file in files if not file.name.startswith(".")):
        with file.open("rb") as content:
            digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
