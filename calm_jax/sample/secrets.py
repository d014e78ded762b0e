"""Keeps a server's keys out of messages and files."""

import os
import re
from collections.abc import Iterator, Mapping

from calm_jax._store.digests import json_digest
from calm_jax._util.types import Json
from calm_jax.errors import InputError

KEY = "OPENAI_API_KEY"

_SECRET_NAME = re.compile(r"(key|token|secret|password|auth|authorization)$", re.IGNORECASE)
_LONG = 12  # characters, from which a string may be a key, and is no word that a model would write
_TELLING = 4  # characters, which is what servers show of a key that they mask
_HIDDEN = "***"


def api_key() -> str:
    key = os.environ.get(KEY, "").strip()
    if not re.fullmatch(r"[ -~]*", key):
        raise InputError(f"{KEY} holds a line end or another character that no key has.")
    return key


class Secrets:
    """The API key, and each string among a request's further fields that may be a key."""

    def __init__(self, key: str, request: Mapping[str, Json]) -> None:
        self._secrets = {key} - {""}
        for name, text in _strings(request):
            if text and (_SECRET_NAME.search(name) or len(text) >= _LONG):
                self._secrets.add(text)
        self._keys = {key} | {text for name, text in _strings(request) if _SECRET_NAME.search(name)}

    def out_of_message(self, message: str) -> str:
        """A server may quote a key cut short, escaped or half masked, so every part goes."""
        for secret in self._secrets:
            message = _without_runs(message, secret, _TELLING)
        return message

    def out_of_reply(self, text: str) -> str:
        """A short key, such as vLLM's customary "EMPTY", may be a word of the answer."""
        for key in self._keys:
            if len(key) >= _LONG:
                text = _without_runs(text, key, _LONG)
        return text

    def for_record(self, value: Json, name: str = "") -> Json:
        """A key may be renewed, so it leaves no trace. What only may be one leaves a digest."""
        if isinstance(value, Mapping):
            return {field: self.for_record(inner, field) for field, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.for_record(inner, name) for inner in value]
        if not isinstance(value, str) or value not in self._secrets:
            return value
        if value in self._keys:
            return _HIDDEN
        return "sha256:" + json_digest(value, 12)


def _strings(value: Json, name: str = "") -> Iterator[tuple[str, str]]:
    """Each string in a JSON value, after the name of its field."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping):
        for field, inner in value.items():
            yield from _strings(inner, str(field))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _strings(inner, name)


def _without_runs(text: str, secret: str, length: int) -> str:
    """Hides each stretch of `text` that shares `length` characters in a row with `secret`."""
    length = min(length, len(secret))
    runs = {secret[start : start + length] for start in range(len(secret) - length + 1)}
    starts = sorted(
        found.start() for run in runs if run in text for found in re.finditer(re.escape(run), text)
    )
    parts: list[str] = []
    end = 0
    for start in starts:
        if start > end or not parts:
            parts += [text[end:start], _HIDDEN]
        end = start + length
    return "".join([*parts, text[end:]])
