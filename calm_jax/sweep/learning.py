"""CALM against a token model, at equal training FLOPs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calm_jax._store.plots import figure
from calm_jax._util.paths import Path, as_path
from calm_jax.errors import InputError
from calm_jax.io.run import VALIDATION
from calm_jax.sweep.grid import RunConfig, SweepCell, make_cell
from calm_jax.sweep.run import Sweep
from calm_jax.train.config import EDITION, TrainConfig
from calm_jax.train.cost import config_flops
from calm_jax.train.metrics import read_metrics

_TOKEN = "token."
_PAIRS = ("calm", "transformer"), ("calm", "block")
_CURVE = "valid_windows=96", "valid_samples=4"
_SCORES = {"brier_1": "Brier-1, %", "brier_2": "Brier-2, %", "brier_lm": "BrierLM"}
_COSTS = {"train_flops": "Training FLOPs", "seconds": "Training time, s"}


def rivals(
    configs: dict[str, str],
    overrides: Sequence[str],
    *,
    seeds: Sequence[int],
    points: int,
    vocab_size: int,
    edition: int = EDITION,
) -> list[SweepCell]:
    """For each seed, a CALM model and a token model whose steps add up to the same FLOPs.

    Args:
        configs: Those of "calm", "autoencoder" and "token". All seeds share one autoencoder.
        overrides: As in a sweep. `token.KEY` is for the token model.
    """
    sizes = {"vocab_size": vocab_size}
    for change in overrides:
        _refuse_derived(change.partition("=")[0].strip())
    ours = [change for change in overrides if not change.startswith(_TOKEN)]
    theirs = [change.removeprefix(_TOKEN) for change in overrides if change.startswith(_TOKEN)]

    def cell(name: str, changes: list[str], seed: int = 0) -> SweepCell:
        sweep = {"model": configs[name], "autoencoder": configs["autoencoder"]}
        changes = ["eval.samples=4", *changes, f"seed={seed}"]
        return make_cell(sweep, {"model": name, "seed": str(seed)}, changes, None, edition)

    def watched(steps: int) -> list[str]:
        every = -(-steps // points)
        return [f"valid_every={every}", *_CURVE]

    preset, other = (RunConfig(configs[name], (), edition).resolve() for name in ("calm", "token"))
    if (kinds := (preset.model.kind, other.model.kind)) not in _PAIRS:
        raise InputError(
            "`calm` and `token` must be of the kinds calm and transformer or block, "
            f"not {' and '.join(kinds)}."
        )
    first = cell("calm", ours)
    assert first.autoencoder
    config = first.model.resolve(sizes)
    shared = [f"data.window={config.data.window}", f"dtype={config.dtype or ''}"]
    theirs = shared + [change for change in ours if change.startswith("eval.")] + theirs
    budget = config.steps * config_flops(config, first.autoencoder.resolve(sizes).model)
    steps = max(round(budget / config_flops(cell("token", theirs).model.resolve(sizes), None)), 1)
    changes = {
        "calm": watched(config.steps) + _lasting(config.steps, preset) + ours,
        "token": watched(steps) + _lasting(steps, other) + theirs,
    }
    return [cell(name, changes[name], seed) for seed in seeds for name in changes]


def _refuse_derived(key: str) -> None:
    if key.removeprefix(_TOKEN) == "seed":
        raise InputError(f"Use `seeds` in place of {key}.")
    if key == "token.steps":
        raise InputError("The token model's steps follow from CALM's FLOPs. Set steps.")
    if key.startswith(_TOKEN) and key.rpartition(".")[2] in ("window", "dtype"):
        raise InputError(f"Both models have CALM's {key.rpartition('.')[2]}. Leave out {key}.")


def _lasting(steps: int, preset: TrainConfig) -> list[str]:
    """A rate that decays does so until the last step, in both models."""
    return [f"steps={steps}"] + [f"decay_until={steps}"] * bool(preset.optimizer.decay_until)


def _seconds(run: Path, steps: Sequence[int]) -> np.ndarray:
    """Of training alone, up to each of `steps`."""
    rows = [[row["step"], row["tokens"], row["tokens_per_second"]] for row in read_metrics(run)]
    at, tokens, speeds = np.reshape(rows, (-1, 3)).T
    return np.interp(steps, [0, *at], [0, *np.cumsum(np.diff(tokens, prepend=0) / speeds)])


def _with_curve(row: dict[str, Any]) -> dict[str, Any]:
    if row["status"] != "done":
        return row
    run, per_step = as_path(row["path"]), row["train_flops"] / row["step"]
    scored = read_metrics(run, VALIDATION)
    *times, total = _seconds(run, [*(point["step"] for point in scored), row["step"]])
    curve = [
        {"step": point["step"], "train_flops": point["step"] * per_step, "seconds": float(seconds)}
        | {name: point.get(name) for name in _SCORES}
        for point, seconds in zip(scored, times, strict=True)
    ]
    return row | {"seconds": float(total), "curve": curve}


def compare(sweep: Sweep, cells: Sequence[SweepCell]) -> dict[str, Any]:
    """Trains and scores what `rivals` gave, and draws the curves."""
    if not len(sweep.data.corpora[0].valid):
        raise InputError(f"{sweep.valid[0]} has no validation split. Prepare it with one.")
    rows = [_with_curve(row) for row in sweep.run(cells)["cells"]]
    run, recipe = sweep.out / cells[0].autoencoder_folder, cells[0].autoencoder
    assert recipe
    config = recipe.resolve({"vocab_size": sweep.data.tokenizer.vocab_size})
    autoencoder = {"path": str(run), "train_flops": config.steps * config_flops(config, None)}
    autoencoder["seconds"] = float(_seconds(run, [config.steps])[0])
    _plot(rows, autoencoder, plot := sweep.out / "learning.png")
    return {"runs": rows, "autoencoder": autoencoder, "plot": str(plot)}


def _plot(rows: list[dict[str, Any]], autoencoder: dict[str, Any], path: Path) -> None:
    styles = {"calm": ("CALM", "C0"), "token": ("Token model", "C1")}
    with figure(path, panels=len(_COSTS), rows=len(_SCORES), height=2.9) as panels:
        pairs = ((score, cost) for score in _SCORES for cost in _COSTS)
        for axes, (score, cost) in zip(panels, pairs, strict=True):
            for row in rows:
                label, colour = styles[row["labels"]["model"]]
                label = (
                    "Block decoder" if label != "CALM" and row.get("block_size", 1) > 1 else label
                )
                points = np.array([[p[cost], p[score]] for p in row.get("curve", ())], float)
                axes.plot(*points.T, "o-", color=colour, markersize=3, label=label)
            axes.axvspan(-autoencoder[cost], 0, color="0.88", label="CALM's autoencoder")
            axes.set(xlabel=_COSTS[cost], ylabel=_SCORES[score])
        handles, labels = panels[0].get_legend_handles_labels()
        once = dict(zip(labels, handles, strict=True))
        panels[0].legend(once.values(), once, fontsize=8)
