"""The options of `draw_bank` that only our own engine has, and those that only a server has."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from calm_jax._util.paths import PathLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    candidates: int | None = None
    exact: bool = False
    by_token: bool = False
    semantic: int | None = None
    random_neighbours: bool = False
    agreement_draws: int = 8
    truncate: bool = False
    kv: PathLike = "exact"
    kv_budget: int | str | None = None
    dtype: str | None = None
    weight_dtype: str | None = None
    sampling_steps: int | None = None
    offload: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model: str
    request: Mapping[str, Any]  # further fields. None takes one out
    timeout: float
    retries: int
