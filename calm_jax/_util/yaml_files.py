"""YAML as users write it."""

import yaml

from calm_jax._util.paths import Path, stamp
from calm_jax._util.types import Json, JsonObject
from calm_jax.errors import InputError

_MAX_BYTES = 2**16


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: dict[str, yaml.Node]) -> yaml.MappingNode:
        """PyYAML would keep the last of two equal keys, and drop the other in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"the key {key.value!r} is given again on line {line}. Join them.")
            seen.add(key.value)
        return node


def parse_yaml(text: str | bytes, source: str) -> Json:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> JsonObject:
    if stamp(path)[0] > _MAX_BYTES:
        raise InputError(f"{path} is too large for a config: the limit is {_MAX_BYTES:,} bytes.")
    raw = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(raw, dict):
        raise InputError(f"{path} must hold keys and values, as in `key: value`.")
    return raw
