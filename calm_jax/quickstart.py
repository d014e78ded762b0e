"""The whole pipeline in minutes, on a corpus that every machine has."""

import json
import pathlib
import sysconfig
import tokenize
from typing import Any

import jax
from jax.sharding import Mesh

from calm_jax.data.prepare import prepare
from calm_jax.data.shards import Mixture
from calm_jax.decode import generate
from calm_jax.errors import InputError
from calm_jax.eval.language_model import evaluate_language_model
from calm_jax.eval.reconstruction import evaluate_autoencoder
from calm_jax.eval.windows import Protocol
from calm_jax.io.load import load
from calm_jax.locks import exclusive
from calm_jax.paths import Path, PathLike, as_path
from calm_jax.progress import stderr
from calm_jax.storage import require_empty, write_atomically
from calm_jax.train.config import load_config
from calm_jax.train.inputs import model_defaults, read_model
from calm_jax.train.plot import plot_curves
from calm_jax.train.trainer import train

PROMPT = "    def __init__(self"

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


def quickstart(
    path: PathLike, mesh: Mesh, *, steps: int, seed: int, batch_size: int, dtype: str | None
) -> dict[str, Any]:
    """Trains CALM for `steps` and its autoencoder for half as many. A second call resumes."""
    out = as_path(path)
    data, autoencoder, calm = out / "data", out / "autoencoder", out / "calm"

    def run(preset: str, steps: int, folder: Path, frozen: Path | None) -> None:
        settings = {"steps": steps, "decay_until": steps, "seed": seed, "batch_size": batch_size}
        changes = [f"{key}={value}" for key, value in settings.items()] + [f"dtype={dtype or ''}"]
        config = load_config(preset, changes, defaults=model_defaults(corpus, None))
        train(config, corpus, folder, mesh, autoencoder=frozen and read_model(frozen, corpus))

    with exclusive(out):
        stderr.print("1/4  Preparing this Python's standard library", style="bold")
        if not (out / _CORPUS).exists():
            require_empty(out, "quickstart")
            _write_corpus(out / _CORPUS)
        counts = prepare([out / _CORPUS], data)
        stderr.print("{documents:,} files, {tokens:,} tokens".format(**counts))
        corpus = Mixture.open([data])

        stderr.print("2/4  Training the autoencoder: 4 tokens to one vector and back", style="bold")
        run("tiny-autoencoder", max(steps // 2, 1), autoencoder, None)
        stderr.print("3/4  Training CALM to predict the next vector", style="bold")
        run("tiny-calm", steps, calm, autoencoder)

        stderr.print("4/4  Scoring both on files that neither has seen", style="bold")
        with jax.set_mesh(mesh):
            model, tokens = load(calm, dtype=dtype).model, corpus.corpora[0].valid[:]
            protocol = Protocol(window=256, samples=8, batch_size=batch_size, seed=seed)
            blocks = evaluate_autoencoder(model.autoencoder, corpus.tokenizer, tokens, protocol)
            scores = evaluate_language_model(model, corpus.tokenizer, tokens, protocol)
            [sample] = generate(model, corpus.tokenizer, PROMPT, seed=seed).outputs
        plot_curves({"Autoencoder": autoencoder, "CALM": calm}, out / "curves.png")
    paths = {"data": data, "autoencoder": autoencoder, "calm": calm, "plot": out / "curves.png"}
    named = {name: str(path) for name, path in paths.items()}
    return {**blocks, **scores, "prompt": PROMPT, "sample": sample.text, **named}
