"""The work that needs a device. Each function is called in a process of its own."""

import contextlib
import dataclasses
import json
import platform
import resource
import shutil
import sys
import time
from collections.abc import Iterator, Sequence

import jax

import calm_jax
from calm_jax._store.migrations.studies import Origin
from calm_jax._store.storage import make_folder, write_atomically
from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.verifier import Verifier
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.cache import CacheFormat
from calm_jax.compress.model import compress_model
from calm_jax.core.mesh import make_mesh
from calm_jax.data.prepare import prepare
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.kernels.native import library
from calm_jax.models import BaseAutoencoder, LanguageModel
from calm_jax.sample.drawing import Decoding
from calm_jax.sample.verifiers import open_verifier
from calm_jax.study.cell import CellRun
from calm_jax.study.engine import ModelEngine
from calm_jax.study.fitting import Infeasible
from calm_jax.study.forecast import announce
from calm_jax.study.settings import (
    CALIBRATION_QUESTIONS,
    OWN_TEXT,
    Cell,
    Conditions,
    Recipe,
    Weights,
)
from calm_jax.weights.bfloat16 import Bfloat16
from calm_jax.weights.packed import WouldRound, is_packed

RUN = "run"  # in the folder of a model that a study trains


def _unseen(task: Task, count: int) -> list[Question]:
    """Its last questions, without any that repeats or restates an earlier one."""
    asked = task.questions[:-count]
    taken = {q.text for q in asked} | {q.pair_id for q in asked if q.pair_id}
    return [q for q in task.questions[-count:] if taken.isdisjoint((q.text, q.pair_id))]


def train_for_study(recipe: Recipe, settings: Conditions, folder: Path) -> None:
    """On questions that come after all of the study's own."""
    from calm_jax.train.api import train_model  # slow to import

    task = settings.open_task(recipe.questions)
    pairs = folder / "pairs.jsonl"
    if not pairs.exists():
        make_folder(folder)
        rows = (
            {"prompt": task.prompt(q), "completion": task.completion(q)}
            for q in _unseen(task, recipe.questions)
        )
        write_atomically(pairs, "".join(json.dumps(row) + "\n" for row in rows))
    prepare([pairs], folder / "data", vocab_size=recipe.vocab_size)

    def train(config: str, overrides: str, out: Path, autoencoder: Path | None) -> None:
        changes = [f"seed={settings.seed}", f"dtype={settings.dtype or ''}", *overrides.split()]
        data = folder / "data"
        train_model(
            config, data, out, overrides=changes, autoencoder=autoencoder, mesh=settings.mesh
        )

    frozen = None
    if recipe.autoencoder:
        frozen = folder / "autoencoder"
        train(recipe.autoencoder, recipe.autoencoder_overrides, frozen, None)
    train(recipe.train, recipe.overrides, folder / RUN, frozen)


def compress_for_study(source: Path, weights: Weights, settings: Conditions, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # what a killed job left
    text = [_calibration_text(settings, folder.parent)] if weights.needs_text else []
    dtype = "bfloat16" if settings.dtype == "bfloat16" else None
    with _infeasible_on(WouldRound):
        compress_model(
            source,
            folder,
            method=str(weights.method),
            bits=weights.bits,
            calibration=text,
            dtype=dtype,
            seed=settings.seed,
        )


def _calibration_text(settings: Conditions, folder: Path) -> str:
    """The name of the text. One that is made of the task's questions is written to `folder`."""
    if settings.calibration != OWN_TEXT:
        return str(settings.calibration)
    task = dataclasses.replace(settings.open_task(CALIBRATION_QUESTIONS), examples=())
    worked = (task.prompt(q) + task.completion(q) for q in _unseen(task, CALIBRATION_QUESTIONS))
    file = folder / "calibration.txt"
    make_folder(folder)
    write_atomically(file, "\n\n".join(worked))
    return str(file)


@contextlib.contextmanager
def _infeasible_on(kind: type[InputError]) -> Iterator[None]:
    """For a model that cannot take a setting. Any other error is tried again next time."""
    try:
        yield
    except kind as error:
        raise Infeasible(str(error)) from None


def run_cell(
    cell: Cell, model: Path, folder: Path, *, origin: Origin, to_forecast: Sequence[Cell]
) -> JsonObject:
    """Writes its banks, and gives its record."""
    began = time.perf_counter()

    def on_pace(attempt: float) -> None:
        announce(to_forecast, time.perf_counter() - began, attempt)

    settings = cell.settings
    task = cell.open_task()
    with jax.set_mesh(make_mesh(settings.mesh)):
        verifier = open_verifier(str(settings.verifier), settings.dtype) if cell.verifies else None
        engine = _open_engine(cell, task, model, verifier, origin)
        record = CellRun(cell, task, engine, folder, verifier).run(on_pace if to_forecast else None)
    return record | {"process_peak_bytes": _process_peak(), "machine": _machine()}


def _open_engine(
    cell: Cell, task: Task, path: Path, verifier: Verifier | None, origin: Origin
) -> ModelEngine:
    procedure, settings = cell.procedure, cell.settings
    decoding = Decoding(
        sampler=Sampler.of(procedure),
        kv=CacheFormat.parse(cell.kv),
        max_new_tokens=procedure.max_new_tokens or settings.max_new_tokens,
        chat=settings.chat_options(),
        thinking_budget=procedure.thinking_budget,
        seed=settings.seed,
    )
    loaded = load(
        path,
        dtype=settings.dtype,
        param_dtype=settings.dtype,  # so that a CPU multiplies bfloat16 with its kernel
        offload=cell.weights.offload,
        for_decoding=True,
    )
    model = loaded.model
    if isinstance(model, BaseAutoencoder):
        raise Infeasible("This model is an autoencoder, which continues nothing.")
    is_limited = settings.memory is not None  # as is every cell with a deadline
    origin.require_same_draws(
        counts_blocks=decoding.sampler.counts_blocks(model),
        limited_by_bfloat16=is_limited and not settings.dtype and _stays_in_bfloat16(model),
    )
    forks = procedure.strategy == "search"
    window = settings.confidence_window
    with _infeasible_on(InputError):
        engine = ModelEngine(model, loaded.tokenizer, task, decoding, verifier, forks, window)
        cell.require_room_to_prune(engine.max_new_tokens)
    if forks and procedure.step * model.block_size >= engine.max_new_tokens:
        raise Infeasible(
            f"A search's first step of {procedure.step} blocks covers all {engine.max_new_tokens} "
            "new tokens, so it would never prune. Lower `step`."
        )
    return engine


def _stays_in_bfloat16(model: LanguageModel) -> bool:
    """Whether a CPU holds any of its weights so, although it computes in float32."""
    weights = jax.tree.leaves(model, is_leaf=is_packed)
    return any(isinstance(weight, Bfloat16) for weight in weights)


def _machine() -> dict[str, str]:
    machine = {
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "system": platform.platform(terse=True),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "calm_jax": calm_jax.__version__,
    }
    if jax.default_backend() == "cpu":
        machine["cpu_kernels"] = library.kernels().variant or "none"
    return machine


def _process_peak() -> int:
    """The device allocator's peak, or on a CPU the process's, with loading and compiling."""
    stats = jax.local_devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
