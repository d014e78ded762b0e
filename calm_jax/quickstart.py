"""The whole pipeline in minutes, on a corpus that every machine has."""

import json
import pathlib
import sysconfig
import tokenize
from typing import Any

import jax
from jax.sharding import Mesh

from calm_jax._store.locks import exclusive
from calm_jax._store.storage import require_empty, write_atomically
from calm_jax._util.paths import Path, PathLike, as_path
from calm_jax._util.progress import stderr
from calm_jax._util.results import LooseResult
from calm_jax.core.mesh import as_mesh
from calm_jax.data.prepare import prepare
from calm_jax.decode import generate
from calm_jax.errors import InputError
from calm_jax.eval.api import evaluate
from calm_jax.io.load import Loaded, load
from calm_jax.io.run import VALIDATION
from calm_jax.text.tokenizer import Tokenizer
from calm_jax.train.api import preset, train_model
from calm_jax.train.cost import config_flops
from calm_jax.train.metrics import read_metrics
from calm_jax.train.plot import plot_validation
from calm_jax.train.resuming import Begun

PROMPTS = (
    "class Reader:\n\n    def __init__(self",
    "def parse(text):\n    if not isinstance(",
    "    def close(self):\n        if self.",
)
TEMPERATURE = 0.25

_CANDIDATES = 1024  # enough for whole blocks of so small a model to match
_BASELINES = {"Token model": "tiny-transformer", "Block decoder": "tiny-block"}
_POINTS = 4  # on the validation curve

_CORPUS = "python-stdlib.jsonl"
# Other people's packages, tests, and tables that are Python in name only.
_LEFT_OUT = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
    "pydoc_data",
}


def _write_corpus(path: Path) -> None:
    root = pathlib.Path(sysconfig.get_path("stdlib"))
    lines = []
    for folder in [
        root,
        *sorted(f for f in root.iterdir() if f.is_dir() and f.name not in _LEFT_OUT),
    ]:
        for file in sorted(folder.glob("*.py" if folder == root else "**/*.py")):
            if _LEFT_OUT.isdisjoint(file.relative_to(root).parts):
                with tokenize.open(file) as source:
                    lines.append(json.dumps({"text": source.read()}) + "\n")
    if not lines:
        raise InputError(
            f"This Python keeps no source files in {root}. Use `calm prepare` instead."
        )
    write_atomically(path, "".join(lines))


def run_quickstart(
    out: PathLike = "runs/demo",
    *,
    steps: int = 1500,
    batch_size: int = 8,
    baselines: bool = False,
    seed: int = 0,
    dtype: str | None = None,
    mesh: str | Mesh | None = None,
) -> LooseResult:
    """Trains, scores and samples a tiny CALM model, as `calm quickstart` does. It resumes.

    Args:
        out: The folder to write.
        steps: CALM's. Its autoencoder takes half as many.
        batch_size: Windows in a step.
        baselines: Whether a token model and a block decoder also train, each with CALM's FLOPs.
        seed: Of everything.
        dtype: To compute in.
        mesh: The devices.

    Returns:
        `reconstruction_accuracy`, `brier`, `brier_lm`, a `sample`, and the paths of what it wrote.
    """
    folder, mesh = as_path(out), as_mesh(mesh)
    data, autoencoder, calm = folder / "data", folder / "autoencoder", folder / "calm"

    def keys(steps: int, points: int) -> dict[str, Any]:
        keys = {"steps": steps, "decay_until": steps, "seed": seed, "batch_size": batch_size}
        watched = {
            "valid_every": -(-steps // max(points, 1)),
            "valid_windows": 48,
            "valid_samples": 4,
        }
        return keys | (watched if points else {}) | {"dtype": dtype}

    def baseline(name: str, flops: float) -> dict[str, Any]:
        stderr.print(f"     Training {name} with as many FLOPs", style="bold")
        per_step = config_flops(preset(name, keys(1, 1), tokenizer=Tokenizer.open(data)), None)
        train_model(
            name, data, folder / name, mesh=mesh, **keys(max(round(flops / per_step), 1), 1)
        )
        return read_metrics(folder / name, VALIDATION)[-1]

    with exclusive(folder):
        begun = Begun.find(autoencoder)
        if begun and begun.config.steps != max(steps // 2, 1):
            raise InputError(f"{out} holds another run, with other `steps`. Choose another `out`.")
        stderr.print("1/4  Preparing this Python's standard library", style="bold")
        if not (folder / _CORPUS).exists():
            require_empty(folder, "quickstart")
            _write_corpus(folder / _CORPUS)
        stderr.print(
            "{documents:,} files, {tokens:,} tokens".format(**prepare(folder / _CORPUS, data))
        )

        stderr.print("2/4  Training the autoencoder: 4 tokens to one vector and back", style="bold")
        train_model("tiny-autoencoder", data, autoencoder, mesh=mesh, **keys(max(steps // 2, 1), 0))
        stderr.print("3/4  Training CALM to predict the next vector", style="bold")
        run = train_model(
            "tiny-calm",
            data,
            calm,
            autoencoder=autoencoder,
            mesh=mesh,
            min_reconstruction=0,  # it is reported below
            **keys(steps, _POINTS),
        )
        rivals = _BASELINES.items() if baselines else ()
        references = {label: baseline(name, run.train_flops) for label, name in rivals}

        stderr.print("4/4  Scoring both on files that neither has seen", style="bold")
        with jax.set_mesh(mesh):
            results = _try_out(load(calm, dtype=dtype), data, batch_size, seed)
        final = {"step": steps, "brier_2": results["brier"][1], "brier_lm": results["brier_lm"]}
        plot_validation(calm, final, references, folder / "curves.png")
    paths = {"data": data, "autoencoder": autoencoder, "calm": calm, "plot": folder / "curves.png"}
    return LooseResult(results | {name: str(path) for name, path in paths.items()})


def _try_out(loaded: Loaded, data: Path, batch_size: int, seed: int) -> dict[str, Any]:
    both = loaded.model, loaded.tokenizer
    sampling: Any = {"temperature": TEMPERATURE, "candidates": _CANDIDATES, "seed": seed}
    texts = [
        output.text for output in generate(*both, PROMPTS, max_new_tokens=24, **sampling).outputs
    ]
    scoring: Any = {"samples": 4, "batch_size": batch_size, "seed": seed}
    return {
        **evaluate(*both, data, metric="reconstruction", **scoring),
        **evaluate(*both, data, **scoring),
        "prompt": PROMPTS[0],
        "sample": texts[0],
        "continuations": [prompt + text for prompt, text in zip(PROMPTS, texts, strict=True)],
    }
