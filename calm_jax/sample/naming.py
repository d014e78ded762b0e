"""The name of a system: its model, and whatever tells it from that model's default settings."""

import os
from collections.abc import Sequence

from calm_jax._util.types import PathLike
from calm_jax.settings.banks import Drawing
from calm_jax.settings.sampling import Sampling

_LEADING = "temperature", "candidates", "exact", "by_token", "top_k", "top_p", "min_p"


def system_name(settings: Drawing, sampling: Sampling, is_chat: bool, last: Sequence[str]) -> str:
    changed = sampling.changed()
    in_order = {name: changed[name] for name in _LEADING if name in changed} | changed
    words = [settings.served_model or _last_part(settings.model)]
    words += [_tag(name, value) for name, value in in_order.items()]
    kv = _last_part(str(settings.kv)).lower()
    if kv != "exact":
        words.append(kv)
    if settings.style == "steps":
        words.append("steps")
    if settings.shots is not None:
        words.append(f"shots={settings.shots}")
    if settings.template:
        words.append(_last_part(settings.template))
    if is_chat and not settings.is_served:
        words.append("chat")
    if settings.thinking is not None:
        words.append("thinking=on" if settings.thinking else "thinking=off")
    if settings.seed:
        words.append(f"seed={settings.seed}")
    return " ".join([*words, *last])


def _tag(name: str, value: object) -> str:
    if name == "temperature":
        return f"T={value:.3g}"
    flag = name.replace("_", "-")
    return flag if value is True else f"{flag}={value}"


def _last_part(name: PathLike) -> str:
    return os.path.basename(os.path.abspath(name))
