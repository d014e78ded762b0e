"""Takes a study through its cells. This process never opens a device, so that theirs can."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable

from calm_jax._store.manifests import Manifest, file_sums
from calm_jax._store.migrations.studies import Origin
from calm_jax._store.storage import held, make_folder
from calm_jax._util.paths import Path, is_remote
from calm_jax._util.progress import stderr, warn
from calm_jax._util.types import JsonObject
from calm_jax.answers.banks.verifier import names_function
from calm_jax.answers.tasks.generated import GENERATORS
from calm_jax.answers.tasks.golds import as_gold, golds
from calm_jax.errors import InputError
from calm_jax.experiments.store import CellStore, announce_cell
from calm_jax.io.load import locate, model_folder
from calm_jax.sample.bank import stored_rows
from calm_jax.study import jobs
from calm_jax.study.cell import BANK, TUNING_BANK, tidy
from calm_jax.study.fitting import Infeasible
from calm_jax.study.forecast import outlook
from calm_jax.study.grid import Study
from calm_jax.study.identities import Identities
from calm_jax.study.processes import Arguments, Launch, ProcessDied
from calm_jax.study.settings import Cell, Recipe
from calm_jax.study.sharing import can_stand_for, share

_RECORD = Manifest("cell.json", version=1)
_READY = Manifest("ready.json", version=1)  # of a model that the study made


class StudyFolder:
    """Several workers may share one."""

    def __init__(self, study: Study, out: Path, launch: Launch) -> None:
        if is_remote(out):
            raise InputError(f"A study needs `out` on a local or shared file system, not {out}.")
        self.out = out
        self._launch = launch
        self._broken: dict[Path, Exception] = {}
        self._models = _locate_models(study.cells)
        self._origin = Origin.of(CellStore(out, "study").open())
        self._identities = Identities(out, self._models, self._origin)
        self.study = study if self._origin.samples_questions else _in_file_order(study)
        if not self._origin.samples_questions:
            self._require_same_questions()

    def _require_same_questions(self) -> None:
        """An earlier release may have read the file otherwise, and then no cell finds its work."""
        settings = self.study.settings
        has_work = any(self.folder(cell).exists() for cell in self.study.cells)
        if has_work or settings.task in GENERATORS:
            return
        task = settings.open_task()
        asked = {question.id: (question.text, golds(question.gold)) for question in task.questions}
        banks = [path for name in (TUNING_BANK, BANK) for path in self.out.glob(f"cells/*/{name}")]
        for row in itertools.chain.from_iterable(map(stored_rows, banks)):
            name, stored = row["question_id"], (row["question"], golds(as_gold(row["gold"])))
            if name in task.left_out or asked.get(name, stored) != stored:
                raise InputError(
                    f"An earlier release began this study, and the question {name!r} is now read "
                    "differently: its file has changed, or has a column or a gold that is taken "
                    f"another way. The report and the banks in {self.out} are as they were. To "
                    "draw again, choose another `out`."
                )

    def folder(self, cell: Cell) -> Path:
        return self._identities.cell_folder(cell)

    def record(self, cell: Cell) -> JsonObject:
        """Its `status` is done, infeasible, failed or pending."""
        folder = self.folder(cell)
        record = _RECORD.read(folder) if _RECORD.is_in(folder) else {"status": "pending"}
        _RECORD.require_unchanged(folder, record)
        return {key: value for key, value in record.items() if key != "files"}

    def lock(self, name: str) -> contextlib.AbstractContextManager[object]:
        return held(self.out / f".{name}.lock")

    def run(self, first: int = 0, step: int = 1) -> None:
        """Every `step`-th cell that is not finished. Those that failed are tried again."""
        own = list(enumerate(self._in_order(), 1))[first::step]
        to_forecast = [cell for _, cell in own if not self._is_finished(cell)]
        if to_forecast:
            stderr.print(outlook(self.study.settings, to_forecast).sentence)
        for number, cell in own:
            folder = self.folder(cell)
            with self.lock(folder.name):
                if self._is_finished(cell):
                    continue
                announce_cell(number, len(self.study.cells), cell.name)
                make_folder(folder)
                record = self._outcome(cell, folder, to_forecast)
                _RECORD.write(folder, record)
                if record["status"] == "failed":
                    warn(f"{cell.name} failed, and is tried again next time. {record['reason']}")
                else:
                    tidy(folder)
            to_forecast = [] if _has_run(record) else to_forecast[1:]

    def _in_order(self) -> list[Cell]:
        """The largest budgets first, since their runs may stand for the others."""
        if "budget" not in self.study.cells[0].labels:
            return self.study.cells
        return sorted(self.study.cells, key=lambda cell: (-cell.deadline, -cell.memory))

    def _is_finished(self, cell: Cell) -> bool:
        return self.record(cell)["status"] in ("done", "infeasible")

    def _outcome(self, cell: Cell, folder: Path, to_forecast: list[Cell]) -> JsonObject:
        try:
            result = self._shared(cell, folder) or self._drawn(cell, folder, to_forecast)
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

    def _drawn(self, cell: Cell, folder: Path, to_forecast: list[Cell]) -> JsonObject:
        self._origin.require_same_prompts(is_chat=bool(cell.settings.chat_options()))
        job = functools.partial(jobs.run_cell, origin=self._origin, to_forecast=to_forecast)
        return self._launch(job, cell, self._model(cell), folder)

    def _shared(self, cell: Cell, folder: Path) -> JsonObject | None:
        """From the run of a cell that differs only in its budget, if there is one that will do."""
        if "budget" not in cell.labels:
            return None
        kind = self._without_budget(cell)
        alike = [other for other in self.study.cells if self._without_budget(other) == kind]
        for other in alike + [_in_a_study_of_one_budget(other) for other in alike]:
            source, record = self.folder(other), self.record(other)
            if _has_run(record) and can_stand_for(cell, other, source, record):
                selector = share(cell, source, folder)
                own = {"selector": selector, "compile_seconds": 0, "shared_from": other.name}
                return record | own
        return None

    def _without_budget(self, cell: Cell) -> JsonObject:
        identity = self._identities.of_cell(_in_a_study_of_one_budget(cell))
        for key in "memory", "deadline":
            identity["settings"].pop(key, None)
        return identity

    def _model(self, cell: Cell) -> Path:
        """Trains and compresses what no other cell has."""
        if isinstance(cell.model, Recipe):
            folder = self._identities.model_folder(cell)
            if not _READY.is_in(folder):
                self._origin.require_same_presets(cell.model.configs)
            self._once(folder, jobs.train_for_study, cell.model, cell.settings, folder)
            source = folder / jobs.RUN
        else:
            source = self._models[cell.model]
        if not cell.weights.method:
            return source
        folder = self._identities.weights_folder(cell)
        target = folder / "model"
        self._once(folder, jobs.compress_for_study, source, cell.weights, cell.settings, target)
        return target

    def _once(
        self, folder: Path, job: Callable[[*Arguments], None], *arguments: *Arguments
    ) -> None:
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


def _locate_models(cells: list[Cell]) -> dict[str, Path]:
    names = {cell.model for cell in cells if isinstance(cell.model, str)}
    verifiers = {str(cell.settings.verifier) for cell in cells if cell.verifies}
    names |= {verifier for verifier in verifiers if not names_function(verifier)}
    paths = {name: locate(name) for name in names}
    for path in paths.values():
        model_folder(path)  # refuses what is no model
    return paths


def _in_file_order(study: Study) -> Study:
    cells = [
        cell._replace(settings=dataclasses.replace(cell.settings, sampled=False))
        for cell in study.cells
    ]
    return Study(cells[0].settings, cells, study.source)


def _in_a_study_of_one_budget(cell: Cell) -> Cell:
    labels = {axis: label for axis, label in cell.labels.items() if axis != "budget"}
    return cell._replace(labels=labels)


def _has_run(record: JsonObject) -> bool:
    return record["status"] == "done" and "shared_from" not in record
