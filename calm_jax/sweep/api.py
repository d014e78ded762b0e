"""`run_sweep`, and the comparison at equal FLOPs that is built on it."""

import functools
import os

from calm_jax._store.migrations.experiments import new_manifest
from calm_jax._store.migrations.sweeps import with_its_presets
from calm_jax._util.paths import Path, as_path, several
from calm_jax.core.hosts import on_leader
from calm_jax.core.mesh import as_mesh
from calm_jax.data.shards import Mixture
from calm_jax.errors import InputError
from calm_jax.experiments.store import CellStore
from calm_jax.io.load import locate, read_stored
from calm_jax.models import AnyModelConfig, AutoencoderConfig
from calm_jax.settings.base import called_with
from calm_jax.settings.experiments import CommonKeys, Learning, Sweeping
from calm_jax.sweep.cell import SweepCell
from calm_jax.sweep.grid import read_cells
from calm_jax.sweep.learning import LearningResult, compare, rivals
from calm_jax.sweep.report import SweepResult
from calm_jax.sweep.run import Sweep
from calm_jax.train.cost import config_flops
from calm_jax.train.teaching import planned_teacher_flops, require_untaught


@called_with(Sweeping)
def run_sweep(settings: Sweeping) -> SweepResult:
    """Trains and scores a grid of configs, or resumes doing so, as `calm sweep` does.

    `batch_size`, `seed` and `dtype` hold for the autoencoders too.

    Example:
        ```python
        calm_jax.run_sweep("tiny-block", "data/mine", "sweeps/lr", overrides={"lr": [2e-3, 5e-3]})
        ```
    """
    frozen = locate(settings.autoencoder) if settings.autoencoder else None
    given = _autoencoder_config(frozen) if frozen else None
    init = locate(settings.init) if settings.init else None
    start = read_stored(init) if init else None
    if start and start.autoencoder and not given:  # a CALM model brings its own
        given = start.autoencoder
    out = as_path(settings.out) if settings.out else None
    manifest = on_leader(CellStore(out, "sweep").read) if out else new_manifest()
    common = CommonKeys.of(settings).changed()
    read = functools.partial(
        read_cells,
        os.fspath(settings.sweep),
        settings.overrides,
        common,
        given,
        start and start.config,
    )
    cells = with_its_presets(manifest, read)
    if not settings.teacher:
        for cell in cells:
            require_untaught(cell.model.resolve())

    folders = [os.fspath(name) for name in several(settings.data)]
    mixture = Mixture.open(folders) if folders else None
    teacher = locate(settings.teacher) if settings.teacher else None
    if settings.dry_run:
        vocab_size = mixture.tokenizer.vocab_size if mixture else None
        teaching = read_stored(teacher).config if teacher else None
        return _listed(cells, given, teaching, given.vocab_size if given else vocab_size)
    if not (mixture and out):
        raise InputError("Give `data` and `out`, or `dry_run`.")
    text = [os.fspath(name) for name in several(settings.valid)] or folders[:1]
    return Sweep(mixture, text, out, as_mesh(settings.mesh), frozen, init, teacher).run(cells)


def _autoencoder_config(path: Path) -> AutoencoderConfig:
    config = read_stored(path).config
    if config.family != "autoencoder":
        raise InputError(f"`autoencoder` is a {config.kind} model.")
    return config


def _listed(
    cells: list[SweepCell],
    given: AutoencoderConfig | None,
    teacher: AnyModelConfig | None,
    vocab_size: int | None,
) -> SweepResult:
    rows = []
    flops_by_autoencoder = {}
    total = teaching = 0.0
    for cell in cells:
        config = cell.model.resolve(vocab_size)
        frozen = given if config.model.family == "calm" else None
        if cell.autoencoder:
            first = cell.autoencoder.resolve(vocab_size)
            assert isinstance(first.model, AutoencoderConfig)
            flops_by_autoencoder[cell.autoencoder_folder] = first.steps * config_flops(first, None)
            frozen = first.model
        flops = config.steps * config_flops(config, frozen)
        rows.append({"labels": cell.labels, "run": cell.folder, "train_flops": flops})
        total += flops
        teaching += planned_teacher_flops(teacher, config) if teacher else 0
    total += sum(flops_by_autoencoder.values())
    return SweepResult(cells=rows, train_flops=total, teacher_flops=teaching or None)


@called_with(Learning)
def compare_learning(settings: Learning) -> LearningResult:
    """Trains CALM and a rival at equal FLOPs, as `calm bench learning` does."""
    corpus = Mixture.open([settings.data])
    out = as_path(settings.out)
    read = functools.partial(rivals, settings, corpus.tokenizer.vocab_size)
    cells = with_its_presets(CellStore(out, "sweep").read(), read)
    sweep = Sweep(corpus, [os.fspath(settings.data)], out, as_mesh(settings.mesh), None)
    return compare(sweep, cells)
