"""Orbax checkpoints. Each item is a flat dictionary of named arrays, whatever the classes are."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from calm_jax.core.trees import named_arrays, with_arrays
from calm_jax.errors import InputError

_KEEP = 3


def latest_step(folder: Path) -> int | None:
    """The last complete checkpoint. One that is still being written has another name."""
    names = [entry.name for entry in folder.iterdir()] if folder.is_dir() else []
    return max((int(name) for name in names if name.isdecimal()), default=None)


def restore(folder: Path, step: int, item: str, template: Any) -> Any:
    """One item, with the structure, dtypes and shardings of `template`'s abstract arrays."""
    path = folder.resolve() / str(step) / item
    try:
        with ocp.StandardCheckpointer() as checkpointer:
            return with_arrays(template, checkpointer.restore(path, named_arrays(template)))
    except Exception as error:  # Orbax wraps a failed read in a bare Exception
        raise InputError(
            f"Cannot read the checkpoint {path.parent}: {str(error)[:300]}\n"
            "If it is damaged, move it away, and the one before it will be used."
        ) from None


class Saver:
    """Saves in the background. A checkpoint gets its name only once it is complete."""

    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager = manager

    def save(self, step: int, **items: Any) -> None:
        named = {name: ocp.args.StandardSave(named_arrays(tree)) for name, tree in items.items()}
        self._manager.save(step, args=ocp.args.Composite(**named), force=True)


@contextlib.contextmanager
def saver(folder: Path) -> Iterator[Saver]:
    options = ocp.CheckpointManagerOptions(max_to_keep=_KEEP, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder.resolve(), options=options) as manager:
        yield Saver(manager)
