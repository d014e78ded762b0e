"""Takes a study through its cells. This process never opens a device, so that theirs can."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from calm_jax._store.digests import digest_of, fingerprint
from calm_jax._store.manifests import Manifest, file_sums
from calm_jax._store.storage import held, make_folder, require_empty
from calm_jax._util.paths import Path, is_remote
from calm_jax._util.progress import stderr, warn
from calm_jax.answers.banks.verifier import names_function
from calm_jax.answers.tasks.functions import source_file
from calm_jax.cache import CacheFormat
from calm_jax.errors import InputError
from calm_jax.io.load import locate, model_folder
from calm_jax.study import jobs
from calm_jax.study.cell import BANK, TUNING_BANK, tidy
from calm_jax.study.fitting import Infeasible
from calm_jax.study.forecast import outlook
from calm_jax.study.grid import Study
from calm_jax.study.processes import ProcessDied
from calm_jax.study.settings import LATER_KEYS, OWN_TEXT, Cell, Recipe
from calm_jax.study.sharing import can_stand_for, share
from calm_jax.train.config import EDITION, edition_of

MANIFEST = Manifest("calm-study.json", version=1)
RECORD = Manifest("cell.json", version=1)

_READY = Manifest("ready.json", version=1)  # of a model that the study made


def _digest(*parts: Any) -> str:
    return digest_of(json.dumps(parts, default=repr), 10)


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:100]


def _in_file_order(study: Study) -> Study:
    cells = [
        cell._replace(settings=dataclasses.replace(cell.settings, sampled=False))
        for cell in study.cells
    ]
    return Study(cells[0].settings, cells, study.source)


class StudyFolder:
    """Several workers may share one. A cell's folder is named after all that decides its result."""

    def __init__(self, study: Study, out: Path, launch: Callable[..., Any]) -> None:
        """`launch(function, *arguments)` does a job of `jobs`."""
        if is_remote(out):
            raise InputError(f"A study needs `out` on a local or shared file system, not {out}.")
        self.study, self.out, self._launch = study, out, launch
        self._task = functools.cache(lambda settings: _digest(settings.open_task()))
        self._broken = dict[Path, Exception]()
        self._fingerprint = functools.cache(fingerprint)
        names = {cell.model for cell in study.cells if isinstance(cell.model, str)}
        verifiers = (str(cell.settings.verifier) for cell in study.cells if cell.verifies)
        names |= {verifier for verifier in verifiers if not names_function(verifier)}
        self._paths = {name: locate(name) for name in names}
        for path in self._paths.values():
            model_folder(path)  # refuses what is no model
        if not MANIFEST.is_in(out):
            require_empty(out, "study", ours=(MANIFEST.name,))
            make_folder(out)
            MANIFEST.write(out, {"presets": EDITION, "sampled": True})
        if not MANIFEST.read(out).get("sampled"):
            self.study = _in_file_order(study)
        self._edition = edition_of(MANIFEST, out)

    def folder(self, cell: Cell) -> Path:
        settings = cell.settings
        shared = settings.to_dict() | {"task": self._task(settings), "memory": settings.budget}
        unused = ["attempts"] if cell.has_deadline else ["max_attempts", "deadline"]
        for key in [*unused, "tolerance", "examples", "calibration", "verifier"]:
            del shared[key]
        verifier = self._function_or_model(str(settings.verifier)) if cell.verifies else None
        grader = self._function_or_model(settings.grader or "")
        choices: tuple[Any, ...] = (
            CacheFormat.parse(cell.kv),
            cell.weights,
            cell.procedure,
            cell.selectors,
        )
        choices += ("by token",) * cell.procedure.by_token
        if later := cell.procedure.later_keys():
            choices += (later,)
        for key in LATER_KEYS:  # which leave the names of the first release's folders as they were
            if shared[key] is None:
                del shared[key]
        if settings.template:
            shared["template"] = self._fingerprint(settings.template)
        digest = _digest(cell.name, shared, verifier, grader, self._weights_digest(cell), choices)
        return self.out / "cells" / f"{_slug(cell.name)}-{digest}"

    def record(self, cell: Cell) -> dict[str, Any]:
        """Its `status` is done, infeasible, failed or pending."""
        folder = self.folder(cell)
        record = RECORD.read(folder) if RECORD.is_in(folder) else {"status": "pending"}
        RECORD.require_unchanged(folder, record)
        return {key: value for key, value in record.items() if key != "files"}

    def lock(self, name: str) -> contextlib.AbstractContextManager[Any]:
        return held(self.out / f".{name}.lock")

    def in_order(self) -> list[Cell]:
        """The largest budgets first, since their runs may stand for the others."""
        if "budget" not in self.study.cells[0].labels:
            return self.study.cells
        return sorted(self.study.cells, key=lambda cell: (-cell.deadline, -cell.memory))

    def run(self, first: int = 0, step: int = 1) -> None:
        """Every `step`-th cell that is not finished. Those that failed are tried again."""
        own = list(enumerate(self.in_order(), 1))[first::step]
        left = [cell for _, cell in own if not self._is_finished(cell)]
        if left:
            stderr.print(outlook(self.study.settings, left)["sentence"])
        for number, cell in own:
            with self.lock((folder := self.folder(cell)).name):
                if self._is_finished(cell):
                    continue
                stderr.print(f"{number}/{len(self.study.cells)}  {cell.name}", style="bold")
                make_folder(folder)
                RECORD.write(folder, record := self._outcome(cell, folder, left))
                has_told = record["status"] == "done" and "shared_from" not in record
                left = [] if has_told else left[1:]
                if record["status"] == "failed":
                    warn(f"{cell.name} failed, and is tried again next time. {record['reason']}")
                else:
                    tidy(folder)

    def _is_finished(self, cell: Cell) -> bool:
        return self.record(cell)["status"] in ("done", "infeasible")

    def _outcome(self, cell: Cell, folder: Path, to_forecast: list[Cell]) -> dict[str, Any]:
        try:
            job = functools.partial(jobs.run_cell, to_forecast=to_forecast)
            result = self._shared(cell, folder) or self._launch(
                job, cell, self._model(cell), folder, self._edition
            )
            banks = {name: (folder / name).read_bytes() for name in (BANK, TUNING_BANK)}
            return {"status": "done", **result, "files": file_sums(banks)}
        except Infeasible as error:
            return {"status": "infeasible", "reason": str(error)}
        except InputError as error:  # such as a damaged file, which may be mended
            return {"status": "failed", "reason": str(error)}
        except ProcessDied:
            return {"status": "failed", "reason": "Its process died, perhaps for lack of memory."}
        except Exception as error:
            return {"status": "failed", "reason": f"{type(error).__name__}: {error}"[:500]}

    def _shared(self, cell: Cell, folder: Path) -> dict[str, Any] | None:
        if "budget" not in cell.labels:
            return None
        kind = self._without_budget(cell)
        alike = [other for other in self.study.cells if self._without_budget(other) == kind]
        # As they were named if the study began with that budget alone.
        alike += [c._replace(labels=dict([*c.labels.items()][1:])) for c in alike]
        for other in alike:
            source, record = self.folder(other), self.record(other)
            has_run = record["status"] == "done" and "shared_from" not in record
            if has_run and can_stand_for(cell, other, source, record):
                selector = share(cell, cell.open_task(self._edition), source, folder)
                own = {"selector": selector, "compile_seconds": 0, "shared_from": other.name}
                return record | own
        return None

    def _without_budget(self, cell: Cell) -> Path:
        settings = dataclasses.replace(cell.settings, memory=None, deadline=None)
        return self.folder(cell._replace(labels=cell.labels | {"budget": ""}, settings=settings))

    def _model(self, cell: Cell) -> Path:
        """Trains and compresses what no other cell has."""
        settings, models, label = cell.settings, self.out / "models", cell.labels["model"]
        if isinstance(cell.model, Recipe):
            folder = models / f"{_slug(label)}-{self._model_digest(cell)}"
            self._once(folder, jobs.train_for_study, cell.model, settings, folder, self._edition)
            source = folder / jobs.RUN
        else:
            source = self._paths[cell.model]
        if not (method := cell.weights.method):
            return source
        name = f"{_slug(label)}-{method}{cell.weights.bits or ''}-{self._weights_digest(cell)}"
        target = models / name / "model"
        self._once(target.parent, jobs.compress_for_study, source, cell.weights, settings, target)
        return target

    def _once(self, folder: Path, job: Callable[..., None], *arguments: Any) -> None:
        with self.lock(folder.name):
            if folder in self._broken:
                raise self._broken[folder]
            if not _READY.is_in(folder):
                try:
                    self._launch(job, *arguments)
                except Exception as error:
                    self._broken[folder] = error
                    raise
                _READY.write(folder, {})

    def _model_digest(self, cell: Cell) -> str:
        if isinstance(cell.model, str):
            return _digest(self._fingerprint(str(self._paths[cell.model])))
        recipe, settings = cell.model, cell.settings
        configs = [self._fingerprint(name) for name in (recipe.train, recipe.autoencoder) if name]
        if self._edition == 1:  # when those presets had no suffix
            configs = [name.removesuffix("-v1") for name in configs]
        plain = dataclasses.replace(recipe, train="", autoencoder=None)
        return _digest(plain, configs, self._task(settings), settings.seed, settings.dtype)

    def _weights_digest(self, cell: Cell) -> str:
        settings, (method, bits, _) = cell.settings, cell.weights
        text = cell.weights.needs_text and (
            self._task(settings)
            if settings.calibration == OWN_TEXT
            else self._fingerprint(str(settings.calibration)),
            settings.seed,
        )
        return _digest(self._model_digest(cell), method, bits, text, method and settings.dtype)

    def _function_or_model(self, name: str) -> Any:
        if name in self._paths:
            return self._fingerprint(str(self._paths[name]))
        source, _, function = name.rpartition(":")
        return source and self._fingerprint(source_file(name)), function
