"""`run_sweep`, and the comparison at equal FLOPs that is built on it."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jax.sharding import Mesh

from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.results import LooseResult
from calm_jax.core import hosts
from calm_jax.core.mesh import as_mesh
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.io.load import locate, read_stored
from calm_jax.sweep.grid import SweepCell, read_cells
from calm_jax.sweep.learning import compare, rivals
from calm_jax.sweep.run import MANIFEST, Sweep
from calm_jax.train.config import (
    EDITION,
    Overrides,
    as_assignments,
    autoencoder_preset,
    edition_of,
)
from calm_jax.train.cost import config_flops


def run_sweep(
    sweep: PathLike,
    data: PathLike | Sequence[PathLike] = (),
    out: PathLike | None = None,
    *,
    overrides: Overrides = (),
    valid: PathLike | Sequence[PathLike] = (),
    autoencoder: PathLike | None = None,
    dry_run: bool = False,
    batch_size: int | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    mesh: str | Mesh | None = None,
) -> LooseResult:
    """Trains and scores a grid of configs, or resumes doing so, as `calm sweep` does.

    Args:
        sweep: A shipped sweep such as "tiny-head", a sweep's file, or a config to vary.
        data: Prepared folders.
        out: The sweep's folder.
        overrides: Changes, by their keys. A list of values is one more axis.
        valid: Text to score on. By default the validation split of the first of `data`.
        autoencoder: One to use in place of training any.
        dry_run: Whether only to check the cells, and to list them with their FLOPs.
        batch_size: For the autoencoders too, as are `seed` and `dtype`.
        seed: See `batch_size`.
        dtype: See `batch_size`.
        mesh: The devices.

    Returns:
        `cells`, with their scores, and the paths of a `table` and a `plot`.

    Example:
        ```python
        calm_jax.run_sweep("tiny-block", "data/mine", "sweeps/lr", overrides={"lr": [2e-3, 5e-3]})
        ```
    """
    if isinstance(overrides, Mapping):
        overrides = [f"{k}={','.join(map(str, several(v)))}" for k, v in overrides.items()]
    flags = {"batch_size": batch_size, "seed": seed, "dtype": dtype}
    common = as_assignments({key: value for key, value in flags.items() if value is not None})
    frozen = locate(autoencoder) if autoencoder else None
    given = read_stored(frozen).config if frozen else None
    if given and given.family != "autoencoder":
        raise InputError(f"`autoencoder` is a {given.kind} model.")
    edition = hosts.on_leader(lambda: edition_of(MANIFEST, as_path(out))) if out else None
    cells = read_cells(os.fspath(sweep), several(overrides), common, given, edition)
    folders = [os.fspath(name) for name in several(data)]
    mixture = Mixture.open(folders) if folders else None
    if dry_run:
        return _listed(
            cells, given, given.vocab_size if given else mixture and mixture.tokenizer.vocab_size
        )
    if not (mixture and out):
        raise InputError("Give `data` and `out`, or `dry_run`.")
    text = [os.fspath(name) for name in several(valid)] or folders[:1]
    return LooseResult(Sweep(mixture, text, as_path(out), as_mesh(mesh), frozen).run(cells))


def _listed(cells: list[SweepCell], given: Any, vocab_size: Any) -> LooseResult:
    """Without a `vocab_size`, the FLOPs are for Llama 3's vocabulary."""
    defaults = {"vocab_size": vocab_size} if vocab_size else None
    rows, autoencoders = list[dict[str, Any]](), {}
    for cell in cells:
        config, frozen = cell.model.resolve(defaults), given
        if cell.autoencoder:
            first = cell.autoencoder.resolve(defaults)
            autoencoders[cell.autoencoder_folder] = first.steps * config_flops(first, None)
            frozen = first.model
        flops = config.steps * config_flops(
            config, frozen if config.model.family == "calm" else None
        )
        rows.append({"labels": cell.labels, "run": cell.folder, "train_flops": flops})
    total = sum(row["train_flops"] for row in rows) + sum(autoencoders.values())
    return LooseResult({"cells": rows, "train_flops": total})


def compare_learning(
    data: PathLike,
    out: PathLike,
    *,
    overrides: Overrides = (),
    calm: str = "tiny-calm",
    autoencoder: str | None = None,
    token: str = "tiny-transformer",
    seeds: Sequence[int] = (0,),
    points: int = 5,
    mesh: str | Mesh | None = None,
) -> LooseResult:
    """Trains CALM and a rival at equal FLOPs, as `calm bench learning` does.

    Args:
        data: A prepared folder with a validation split.
        out: The folder for the runs, which resume.
        overrides: For CALM's config, or as autoencoder.KEY, token.KEY and eval.KEY.
        calm: Its config, which sets the FLOPs.
        autoencoder: Its autoencoder's. By default the preset that suits it.
        token: The rival's: a token model or a block decoder.
        seeds: One run of both for each.
        points: The scores on each curve.
        mesh: The devices.

    Returns:
        `runs`, with their curves; the cost of the `autoencoder`; and the path of a `plot`.
    """
    corpus, folder, changes = Mixture.open([data]), as_path(out), as_assignments(overrides)
    autoencoder = autoencoder or autoencoder_preset(calm) or "tiny-autoencoder"
    configs = {"calm": calm, "autoencoder": autoencoder, "token": token}
    cells = rivals(
        configs,
        changes,
        seeds=list(dict.fromkeys(seeds)),
        points=points,
        vocab_size=corpus.tokenizer.vocab_size,
        edition=edition_of(MANIFEST, folder) or EDITION,
    )
    return LooseResult(
        compare(Sweep(corpus, [os.fspath(data)], folder, as_mesh(mesh), None), cells)
    )
