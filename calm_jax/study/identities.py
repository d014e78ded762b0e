"""All that decides a cell or a model of a study, and the folder that is named after it."""

import dataclasses
import functools
from collections.abc import Mapping

from calm_jax._store.digests import fingerprint
from calm_jax._store.migrations.studies import FormerNames, Origin
from calm_jax._util.paths import Path
from calm_jax._util.types import JsonObject
from calm_jax.answers.tasks.functions import source_file
from calm_jax.answers.tasks.questions import Question
from calm_jax.cache import CacheFormat
from calm_jax.experiments.store import folder_name, identity_digest
from calm_jax.study.settings import OWN_TEXT, Cell, Conditions

# These change no attempt, or count by their content and not by their name.
_NOT_BY_NAME = "tolerance", "task", "sampled", "examples", "grader", "verifier", "calibration"
_OF_A_QUESTION = "id", "text", "gold", "grader", "solution", "category", "domain", "pair_id"


class Identities:
    def __init__(self, out: Path, models: Mapping[str, Path], origin: Origin) -> None:
        """`models` has the place of each that the study names, verifiers included."""
        self._out = out
        self._models = models
        self._origin = origin
        self._fingerprint = functools.cache(fingerprint)
        self._task = functools.cache(self._read_task)

    def cell_folder(self, cell: Cell) -> Path:
        identity = self.of_cell(cell)
        _, former = self._task(cell.settings)
        return self._folder("cells", cell.name, identity, former.cell(identity) if former else None)

    def model_folder(self, cell: Cell) -> Path:
        """For the model that the study trains."""
        identity = self._of_model(cell)
        _, former = self._task(cell.settings)
        label = cell.labels["model"]
        return self._folder("models", label, identity, former.model(identity) if former else None)

    def weights_folder(self, cell: Cell) -> Path:
        """For the model that the study compresses."""
        identity = self._of_weights(cell)
        _, former = self._task(cell.settings)
        compression = f"{cell.weights.method}{cell.weights.bits or ''}"
        label = folder_name(cell.labels["model"], compression)
        return self._folder("models", label, identity, former.weights(identity) if former else None)

    def _folder(self, parent: str, label: str, identity: JsonObject, former: str | None) -> Path:
        if former:
            folder = self._out / parent / folder_name(label, former)
            if folder.exists():
                return folder
        return self._out / parent / folder_name(label, identity_digest(identity))

    def of_cell(self, cell: Cell) -> JsonObject:
        settings = cell.settings
        unused = ["attempts"] if cell.has_deadline else ["max_attempts", "deadline"]
        unused += _NOT_BY_NAME
        changed = {key: value for key, value in settings.changed().items() if key not in unused}
        if settings.memory is not None:
            changed["memory"] = settings.budget
        if settings.template:
            changed["template"] = self._fingerprint(settings.template)
        cache = dataclasses.asdict(CacheFormat.parse(cell.kv))
        exact = dataclasses.asdict(CacheFormat())
        return {
            "name": cell.name,
            "has_deadline": cell.has_deadline,
            "settings": changed,
            "task": self._task(settings)[0],
            "grader": self._of_function(settings.grader or ""),
            "verifier": self._of_verifier(str(settings.verifier)) if cell.verifies else None,
            "weights": self._of_weights(cell),
            "offload": cell.weights.offload,
            "kv": {key: value for key, value in cache.items() if value != exact[key]},
            "procedure": cell.procedure.changed(),
            "selectors": cell.selectors,
        }

    def _of_weights(self, cell: Cell) -> JsonObject:
        settings, weights = cell.settings, cell.weights
        identity: JsonObject = {"model": self._of_model(cell)}
        if weights.method:
            identity |= {"method": weights.method, "bits": weights.bits, "dtype": settings.dtype}
        if weights.needs_text:
            identity["seed"] = settings.seed
            if settings.calibration == OWN_TEXT:
                identity["task"] = self._task(settings)[0]
            else:
                identity["calibration"] = self._fingerprint(str(settings.calibration))
        return identity

    def _of_model(self, cell: Cell) -> JsonObject:
        if isinstance(cell.model, str):
            return {"files": self._fingerprint(str(self._models[cell.model]))}
        changed = cell.model.changed()
        return {
            "configs": [self._fingerprint(name) for name in cell.model.configs],
            "recipe": {key: changed[key] for key in changed if key not in ("train", "autoencoder")},
            "task": self._task(cell.settings)[0],
            "seed": cell.settings.seed,
            "dtype": cell.settings.dtype,
        }

    def _of_verifier(self, name: str) -> str | tuple[str, str]:
        if name in self._models:
            return self._fingerprint(str(self._models[name]))
        return self._of_function(name)

    def _of_function(self, name: str) -> tuple[str, str]:
        """Its file's content, unless it is built in, and its name."""
        source, _, function = name.rpartition(":")
        return source and self._fingerprint(source_file(name)), function

    def _read_task(self, settings: Conditions) -> tuple[str, FormerNames | None]:
        task = settings.open_task()
        content = {
            "name": task.name,
            "questions": [_of_question(question) for question in task.questions],
            "examples": [_of_question(question) for question in task.examples],
            "style": task.style,
        }
        former = self._origin.former_names(content | {"grader": task.grader}, settings.grader)
        return identity_digest(content), former


def _of_question(question: Question) -> JsonObject:
    return {key: getattr(question, key) for key in _OF_A_QUESTION}
