"""`plan_run`"""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from calm_jax._util.paths import PathLike, as_path, is_folder, several
from calm_jax._util.results import LooseResult
from calm_jax.cache import CacheFormat
from calm_jax.cache.size import parse_bytes
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.plan.cache import plan_cache, stored_backbone
from calm_jax.plan.chips import Topology
from calm_jax.text import hub
from calm_jax.train.config import Overrides, as_assignments, load_config, presets
from calm_jax.train.plan import Planner, assumed_autoencoder


def plan_run(
    config: PathLike,
    *,
    overrides: Overrides = (),
    topology: str = "v5e-256",
    chip: str | None = None,
    mesh: str | None = None,
    autoencoder: str | None = None,
    data: PathLike | Sequence[PathLike] = (),
    mfu: float = 0.4,
    compile: bool = False,
    kv: PathLike = "exact",
    batch_size: int = 1,
    length: int | None = None,
    prompt_length: int = 0,
    kv_budget: int | str | None = None,
    dtype: str = "bfloat16",
) -> LooseResult:
    """Estimates what a run will cost and whether it fits, as `calm plan` does.

    Args:
        config: A preset or a YAML file; or a model, of which only the cache is sized.
        overrides: As for `preset`.
        topology: Such as "v5e-256", "2xv6e-64" or "h100-8"; or "chip-8", with `chip`.
        chip: The TFLOP/s and GiB of a chip that is not known, such as "362,48".
        mesh: One to judge. By default one is suggested.
        autoencoder: The config of the frozen one. By default the matching preset.
        data: Prepared folders, which give the vocabulary and the number of passes.
        mfu: The share of the peak FLOPs to assume.
        compile: Whether to ask the TPU compiler for the memory. It needs libtpu, and no TPU.
        kv: The cache's format.
        batch_size: The sequences in the cache at a time.
        length: The tokens of each. By default the context.
        prompt_length: The tokens that they all share.
        kv_budget: Counts the attempts that fit in this many bytes.
        dtype: Of the cache.

    Returns:
        `parameters`, `flops_per_token`, `bytes_per_chip`, `fits`, `mesh`, `accumulate`, `remat`,
        `hours`, `chip_hours`, `passes` and `cache_bytes`.

    >>> plan_run("calm-m", topology="h100-8").fits
    True
    """
    if compile and not importlib.util.find_spec("libtpu"):
        raise InputError("`compile` needs libtpu. Install calm-jax[tpu].")
    name, changes, format = os.fspath(config), as_assignments(overrides), CacheFormat.parse(kv)
    budget, result = None if kv_budget is None else parse_bytes(kv_budget), dict[str, Any]()
    backbone: Any
    if _is_model(name):
        if changes or mesh or autoencoder or compile or data:
            raise InputError(
                f"{name} is a model, so only its cache is planned. Overrides, `mesh`, `data`, "
                "`autoencoder` and `compile` go with a config."
            )
        backbone, block_size = stored_backbone(name)
    else:
        mixture = Mixture.open(several(data)) if data else None
        defaults = {"vocab_size": mixture.tokenizer.vocab_size} if mixture else None
        resolved = load_config(name, changes, defaults=defaults)
        frozen = assumed_autoencoder(resolved.model, name, autoencoder)
        result = Planner(resolved, frozen, Topology.parse(topology, chip)).report(
            mesh, mfu, compile
        )
        if mixture:
            result["passes"] = result["tokens"] / sum(len(one.train) for one in mixture.corpora)
        backbone, block_size = getattr(resolved.model, "backbone", None), resolved.model.block_size
    if backbone:
        result |= {"kv": os.fspath(kv)} | plan_cache(
            backbone,
            block_size,
            kv=format,
            dtype=dtype,
            attempts=batch_size,
            length=length or backbone.max_positions * block_size,
            prompt_length=prompt_length,
            budget=budget,
        )
    elif format.bits or length or budget is not None:
        raise InputError(f"{name} is an autoencoder, which has no cache.")
    return LooseResult(result)


def _is_model(name: str) -> bool:
    if (path := as_path(name)).name == "config.json":
        raise InputError(f"To size a model's cache, give its folder: {path.parent}.")
    on_hub = hub.is_name(path) and path.suffix.lower() not in (".yaml", ".yml")
    return name not in presets() and (is_folder(path) or on_hub)
