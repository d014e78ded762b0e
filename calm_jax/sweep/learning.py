"""CALM against a token model, at equal training FLOPs."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from calm_jax._store.migrations.sweeps import FormerPresets
from calm_jax._store.plots import figure
from calm_jax._util.overrides import Changes, read_overrides
from calm_jax._util.paths import Path, as_path
from calm_jax._util.results import Result, result
from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError
from calm_jax.io.run import VALIDATION
from calm_jax.settings.experiments import Learning
from calm_jax.sweep.cell import Configs, SweepCell, make_cell
from calm_jax.sweep.run import Sweep
from calm_jax.train.config import TrainConfig, autoencoder_preset
from calm_jax.train.cost import config_flops
from calm_jax.train.metrics import read_metrics

_TOKEN = "token."
_PAIRS = ("calm", "transformer"), ("calm", "block")
_SCORES = {"brier_1": "Brier-1, %", "brier_2": "Brier-2, %", "brier_lm": "BrierLM"}
_COSTS = {"train_flops": "Training FLOPs", "seconds": "Training time, s"}


@result
class AutoencoderCost(Result):
    path: str
    train_flops: float
    seconds: float


@result
class LearningResult(Result):
    """What `compare_learning` returns. Each run is a sweep's cell, with a `curve` of scores."""

    runs: list[JsonObject]
    autoencoder: AutoencoderCost
    plot: str


def rivals(
    settings: Learning, vocab_size: int, former: FormerPresets | None = None
) -> list[SweepCell]:
    """For each seed, a CALM model and a token model whose steps add up to the same FLOPs."""
    autoencoder = settings.autoencoder or autoencoder_preset(settings.calm) or "tiny-autoencoder"
    configs = {
        "calm": Configs(settings.calm, autoencoder, former),
        "token": Configs(settings.token, autoencoder, former),
    }

    def cell(name: str, changes: Changes, seed: int = 0) -> SweepCell:
        changes = read_overrides({"eval.samples": 4}, changes, {"seed": seed})
        return make_cell(configs[name], {"model": name, "seed": str(seed)}, changes)

    ours, theirs = _apart(read_overrides(settings.overrides))
    presets = {name: one.run(one.model, {}).resolve() for name, one in configs.items()}
    kinds = tuple(preset.model.kind for preset in presets.values())
    if kinds not in _PAIRS:
        raise InputError(
            "`calm` and `token` must be of the kinds calm and transformer or block, "
            f"not {' and '.join(kinds)}."
        )
    first = cell("calm", ours)
    assert first.autoencoder
    config = first.model.resolve(vocab_size)
    budget = config.steps * config_flops(config, first.autoencoder.resolve(vocab_size).model)

    theirs = read_overrides({"data.window": config.data.window, "dtype": config.dtype}, theirs)
    their_step = config_flops(cell("token", theirs).model.resolve(vocab_size), None)
    their_steps = max(round(budget / their_step), 1)
    changes = {
        "calm": read_overrides(_schedule(config.steps, settings.points, presets["calm"]), ours),
        "token": read_overrides(_schedule(their_steps, settings.points, presets["token"]), theirs),
    }
    seeds = dict.fromkeys(settings.seeds)
    return [cell(name, changes[name], seed) for seed in seeds for name in changes]


def _apart(changes: Changes) -> tuple[Changes, Changes]:
    """Those for CALM, and those for its rival. Both are scored alike."""
    for key in changes:
        _refuse_derived(key)
    ours = {key: value for key, value in changes.items() if not key.startswith(_TOKEN)}
    scoring = {key: value for key, value in ours.items() if key.startswith("eval.")}
    theirs = {key.removeprefix(_TOKEN): changes[key] for key in changes if key not in ours}
    return ours, scoring | theirs


def _refuse_derived(key: str) -> None:
    if key.removeprefix(_TOKEN) == "seed":
        raise InputError(f"Use `seeds` in place of {key}.")
    if key == "token.steps":
        raise InputError("The token model's steps follow from CALM's FLOPs. Set steps.")
    if key.startswith(_TOKEN) and key.rpartition(".")[2] in ("window", "dtype"):
        raise InputError(f"Both models have CALM's {key.rpartition('.')[2]}. Leave out {key}.")


def _schedule(steps: int, points: int, preset: TrainConfig) -> Changes:
    """A rate that decays does so until the last step, in both models."""
    changes = {
        "steps": steps,
        "valid_every": math.ceil(steps / points),
        "valid_windows": 96,
        "valid_samples": 4,
    }
    if preset.optimizer.decay_until:
        changes["decay_until"] = steps
    return changes


def _seconds(run: Path, steps: Sequence[int]) -> np.ndarray:
    """Of training alone, up to each of `steps`."""
    rows = [[row["step"], row["tokens"], row["tokens_per_second"]] for row in read_metrics(run)]
    at, tokens, speeds = np.reshape(rows, (-1, 3)).T
    return np.interp(steps, [0, *at], [0, *np.cumsum(np.diff(tokens, prepend=0) / speeds)])


def _with_curve(row: JsonObject) -> JsonObject:
    if row["status"] != "done":
        return row
    run = as_path(row["path"])
    per_step = row["train_flops"] / row["step"]
    scored = read_metrics(run, VALIDATION)
    *times, total = _seconds(run, [*(point["step"] for point in scored), row["step"]])
    curve = [
        {"step": point["step"], "train_flops": point["step"] * per_step, "seconds": float(seconds)}
        | {name: point.get(name) for name in _SCORES}
        for point, seconds in zip(scored, times, strict=True)
    ]
    return row | {"seconds": float(total), "curve": curve}


def compare(sweep: Sweep, cells: Sequence[SweepCell]) -> LearningResult:
    """Trains and scores what `rivals` gave, and draws the curves."""
    if not len(sweep.data.corpora[0].valid):
        raise InputError(f"{sweep.valid[0]} has no validation split. Prepare it with one.")
    runs = [_with_curve(row) for row in sweep.run(cells).cells]
    assert cells[0].autoencoder  # which all seeds share
    config = cells[0].autoencoder.resolve(sweep.data.tokenizer.vocab_size)
    folder = sweep.out / cells[0].autoencoder_folder
    autoencoder = AutoencoderCost(
        path=str(folder),
        train_flops=config.steps * config_flops(config, None),
        seconds=float(_seconds(folder, [config.steps])[0]),
    )
    plot = sweep.out / "learning.png"
    _plot(runs, autoencoder, plot)
    return LearningResult(runs=runs, autoencoder=autoencoder, plot=str(plot))


def _style(run: JsonObject) -> tuple[str, str]:
    """Its name and its colour."""
    if run["labels"]["model"] == "calm":
        return "CALM", "C0"
    return "Block decoder" if run.get("block_size", 1) > 1 else "Token model", "C1"


def _plot(runs: list[JsonObject], autoencoder: AutoencoderCost, path: Path) -> None:
    with figure(path, panels=len(_COSTS), rows=len(_SCORES), height=2.9) as panels:
        for axes, (score, cost) in zip(panels, itertools.product(_SCORES, _COSTS), strict=True):
            for run in runs:
                label, colour = _style(run)
                points = np.array([[p[cost], p[score]] for p in run.get("curve", ())], float)
                axes.plot(*points.T, "o-", color=colour, markersize=3, label=label)
            axes.axvspan(-autoencoder[cost], 0, color="0.88", label="CALM's autoencoder")
            axes.set(xlabel=_COSTS[cost], ylabel=_SCORES[score])
        handles, labels = panels[0].get_legend_handles_labels()
        once = dict(zip(labels, handles, strict=True))
        panels[0].legend(once.values(), once, fontsize=8)
