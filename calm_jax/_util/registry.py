"""Tables of configs by their `kind`, to which a user's code and installed packages can add."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from calm_jax.errors import InputError


class Registry(Mapping[str, Any]):
    """Those defined so far, and those that packages offer as entry points in `group`."""

    def __init__(self, group: str) -> None:
        self._group, self._defined = group, dict[str, Any]()

    def add(self, config: Any) -> None:
        if vars(config).get("kind"):
            self._defined[config.kind] = config

    def __getitem__(self, kind: str) -> Any:
        if kind in self._defined:
            return self._defined[kind]
        point = self._offered()[kind]
        try:
            return point.load()
        except (ImportError, AttributeError) as error:
            raise InputError(f"Cannot import {kind} from {point.value}: {error}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._defined, *self._offered().names}))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _offered(self) -> importlib.metadata.EntryPoints:
        folders = tuple((path, os.path.getmtime(path)) for path in sys.path if os.path.isdir(path))
        return _entry_points(self._group, folders)


@functools.lru_cache(16)
def _entry_points(group: str, _: object) -> importlib.metadata.EntryPoints:
    """A search reads every installed package, so it is repeated only after an install."""
    return importlib.metadata.entry_points(group=group)
