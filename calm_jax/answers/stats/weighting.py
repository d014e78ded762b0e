"""Accuracy over several tasks, each of which has its own weight whatever its questions."""

import collections
from collections.abc import Iterable, Mapping

import numpy as np

from calm_jax.answers.banks.attempts import Attempts
from calm_jax.errors import InputError
from calm_jax.text.cells import listed


def require_known(weights: Mapping[str, float], systems: Iterable[Attempts]) -> None:
    if (known := {domain.casefold() for one in systems for domain in one.domains}) == {""}:
        raise InputError("`task_weights` needs a 'domain' column that names each question's task.")
    if unknown := [name for name in weights if name.casefold() not in known]:
        raise InputError(
            f"`task_weights` names {listed(unknown)}, and the domains are {listed(sorted(known))}."
        )


def question_weights(domains: Iterable[str], weights: Mapping[str, float]) -> np.ndarray:
    """A task's questions share its weight, which is 1 unless it is given."""
    tasks = [domain.casefold() for domain in domains]
    given, sizes = {name.casefold(): w for name, w in weights.items()}, collections.Counter(tasks)
    return np.array([given.get(task, 1) / sizes[task] for task in tasks])
