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
from typing import Any

import jax

import calm_jax
from calm_jax._store.storage import make_folder, write_atomically
from calm_jax._util.paths import Path
from calm_jax.answers.tasks.questions import Question
from calm_jax.answers.tasks.task import Task
from calm_jax.cache import CacheFormat
from calm_jax.compress.model import compress_model
from calm_jax.core.mesh import make_mesh
from calm_jax.core.types import compute_dtype
from calm_jax.data.prepare import prepare
from calm_jax.errors import InputError
from calm_jax.io.load import load
from calm_jax.kernels.native import library
from calm_jax.sample.drawing import Decoding
from calm_jax.sample.verifiers import open_verifier
from calm_jax.study.cell import CellRun
from calm_jax.study.engine import ModelEngine
from calm_jax.study.fitting import Infeasible
from calm_jax.study.forecast import announce
from calm_jax.study.settings import CALIBRATION_QUESTIONS, OWN_TEXT, Cell, Recipe, Settings, Weights
from calm_jax.train.config import preset_in
from calm_jax.weights.packed import WouldRound

RUN = "run"  # in the folder of a model that a study trains


def _unseen(task: Task, count: int) -> list[Question]:
    """Its last questions, without any that repeats or restates an earlier one."""
    asked = task.questions[:-count]
    taken = {q.text for q in asked} | {q.pair_id for q in asked if q.pair_id}
    return [q for q in task.questions[-count:] if taken.isdisjoint((q.text, q.pair_id))]


def train_for_study(recipe: Recipe, settings: Settings, folder: Path, edition: int | None) -> None:
    """On questions that come after all of the study's own."""
    from calm_jax.train.api import train_model  # slow to import

    task, pairs = settings.open_task(recipe.questions, edition), folder / "pairs.jsonl"
    if not pairs.exists():
        make_folder(folder)
        rows = (
            {"prompt": task.prompt(q), "completion": task.completion(q)}
            for q in _unseen(task, recipe.questions)
        )
        write_atomically(pairs, "".join(json.dumps(row) + "\n" for row in rows))
    prepare([pairs], folder / "data", vocab_size=recipe.vocab_size)
    common, frozen = [f"seed={settings.seed}", f"dtype={settings.dtype or ''}"], None
    stages = [(recipe.autoencoder, recipe.autoencoder_overrides, "autoencoder")]
    for name, overrides, out in [*stages, (recipe.train, recipe.overrides, RUN)]:
        if name:
            config, changes = preset_in(name, edition), common + overrides.split()
            train_model(
                config,
                folder / "data",
                folder / out,
                overrides=changes,
                autoencoder=frozen,
                mesh=settings.mesh,
            )
            frozen = folder / out


def compress_for_study(source: Path, weights: Weights, settings: Settings, folder: Path) -> None:
    text = [str(settings.calibration)] * weights.needs_text
    shutil.rmtree(folder, ignore_errors=True)  # what a killed job left
    if text == [OWN_TEXT]:
        task = dataclasses.replace(settings.open_task(CALIBRATION_QUESTIONS), examples=())
        worked = (task.prompt(q) + task.completion(q) for q in _unseen(task, CALIBRATION_QUESTIONS))
        make_folder(folder.parent)
        write_atomically(file := folder.parent / "calibration.txt", "\n\n".join(worked))
        text = [str(file)]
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


@contextlib.contextmanager
def _infeasible_on(kind: type[InputError]) -> Iterator[None]:
    """For a model that cannot take a setting. Any other error is tried again next time."""
    try:
        yield
    except kind as error:
        raise Infeasible(str(error)) from None


def run_cell(
    cell: Cell, model: Path, folder: Path, edition: int | None, to_forecast: Sequence[Cell] = ()
) -> dict[str, Any]:
    began = time.perf_counter()

    def on_pace(attempt: float) -> None:
        announce(to_forecast, time.perf_counter() - began, attempt)

    procedure, settings, task = cell.procedure, cell.settings, cell.open_task(edition)
    decoding = Decoding(
        sampler=procedure.sampler(),
        kv=CacheFormat.parse(cell.kv),
        max_new_tokens=procedure.max_new_tokens or settings.max_new_tokens,
        chat=settings.chat_options(),
        thinking_budget=procedure.thinking_budget,
        seed=settings.seed,
    )
    with jax.set_mesh(make_mesh(settings.mesh)):
        verifier = open_verifier(str(settings.verifier), settings.dtype) if cell.verifies else None
        # An older study's cells all widened a bfloat16 checkpoint, and new ones must compare.
        held = compute_dtype() if edition else None
        loaded = load(
            model,
            dtype=settings.dtype,
            param_dtype=settings.dtype or held,  # so that a CPU multiplies bfloat16 with its kernel
            offload=cell.weights.offload,
            for_decoding=True,
        )
        drawing: Any = loaded.model
        if edition == 1:
            decoding = decoding.with_plain_fallback(drawing, cell.name)
        forks = procedure.strategy == "search"
        with _infeasible_on(InputError):
            engine = ModelEngine(drawing, loaded.tokenizer, task, decoding, verifier, forks)
        limit = engine.max_new_tokens
        if forks and procedure.step * drawing.block_size >= limit:
            raise Infeasible(
                f"A search's first step of {procedure.step} blocks covers all {limit} new tokens, "
                "so it would never prune. Lower `step`."
            )
        result = CellRun(cell, task, engine, folder, verifier).run(on_pace if to_forecast else None)
    is_cpu = jax.default_backend() == "cpu"
    machine = {
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "system": platform.platform(terse=True),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "calm_jax": calm_jax.__version__,
        **({"cpu_kernels": library.kernels().variant or "none"} if is_cpu else {}),
    }
    return result | {"process_peak_bytes": _process_peak(), "machine": machine}


def _process_peak() -> int:
    """The device allocator's peak, or on a CPU the process's, with loading and compiling."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
