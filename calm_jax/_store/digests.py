"""SHA-256, in hexadecimal. Stored files and the names of folders depend on these values."""

import hashlib
import json

from calm_jax._util.paths import as_path, files_under, is_file, matching
from calm_jax._util.types import Json

running_digest = hashlib.sha256  # for content that comes in parts


def digest_of(content: str | bytes, digits: int = 64) -> str:
    """The first `digits` of the digest.

    >>> digest_of("abc", 8)
    'ba7816bf'
    """
    encoded = content.encode() if isinstance(content, str) else content
    return hashlib.sha256(encoded).hexdigest()[:digits]


def json_digest(value: Json, digits: int = 64, *, sort_keys: bool = False) -> str:
    return digest_of(json.dumps(value, sort_keys=sort_keys), digits)


def fingerprint(name: str) -> str:
    """Of a file, a folder or a glob, wherever it lies. Any other name stands for itself."""
    path = as_path(name)
    found = [path] if path.exists() else matching(path)
    if not found:
        return name
    files = [file for one in found for file in ([one] if is_file(one) else files_under(one))]
    digest = running_digest()
    for file in files:
        if not file.name.startswith("."):
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
