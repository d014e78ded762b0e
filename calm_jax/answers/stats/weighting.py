"""Accuracy over several tasks, each of which has its own weight whatever its questions."""

import collections
from collections.abc import Iterable, Mapping

import numpy as np

from calm_jax.answers.banks.attempts import Attempts
from calm_jax.errors import InputError
from calm_jax.text.cells import listed


def require_weighable(weights: Mapping[str, float], systems: Mapping[str, Attempts]) -> None:
    """Weighted means compare only if all systems put their questions into the same tasks."""
    seen: dict[str, str] = {}
    known = {_task(domain) for one in systems.values() for domain in one.domains}
    if known == {_task("")}:
        raise InputError("`task_weights` needs a 'domain' column that names each question's task.")
    unknown = [name for name in weights if _task(name) not in known]
    if unknown:
        raise InputError(
            f"`task_weights` names {listed(unknown)}, and the domains are {listed(sorted(known))}."
        )
    if known <= {_task(name) for name, weight in weights.items() if not weight}:
        raise InputError("`task_weights` must give some domain a weight above 0.")
    for name, one in systems.items():
        tasks = [*map(_task, one.domains)]
        for question, task in zip(one.ids, tasks, strict=True):
            other = seen.setdefault(question, task)
            if other != task:
                raise InputError(
                    f"`task_weights` needs one domain for each question, and {question} has "
                    f"{task} in {name} but {other} elsewhere."
                )
        missing = sorted(known.difference(tasks))
        if missing:
            raise InputError(
                f"`task_weights` needs every domain in every system, and {name} lacks "
                f"{listed(missing)}."
            )


def question_weights(domains: Iterable[str], weights: Mapping[str, float]) -> np.ndarray:
    """A task's questions share its weight, which is 1 unless it is given."""
    tasks = [*map(_task, domains)]
    given, sizes = {_task(name): w for name, w in weights.items()}, collections.Counter(tasks)
    return np.array([given.get(task, 1) / sizes[task] for task in tasks])


def _task(domain: str) -> str:
    return domain.casefold() or "none"
