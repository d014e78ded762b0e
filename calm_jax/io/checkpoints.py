"""Orbax checkpoints. Each item is a flat dictionary of named arrays, whatever the classes are."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from calm_jax._store.migrations.models import lacks_sums
from calm_jax._util.paths import Path, absolute, is_folder, is_remote
from calm_jax.core.trees import named_arrays, with_arrays
from calm_jax.errors import Damaged, InputError, TrainingError
from calm_jax.io.sums import array_sums

_SUMS = "sums"  # an item with those of the others


def saved_steps(folder: Path) -> list[int]:
    """The checkpoints that were completed, the last first."""
    return sorted(ocp.utils.checkpoint_steps(folder), reverse=True) if is_folder(folder) else []


def latest_step(folder: Path) -> int | None:
    return next(iter(saved_steps(folder)), None)


def restore(folder: Path, step: int, item: str, template: PyTree) -> PyTree:
    """One item, shaped like `template`: onto its leaves' shardings, or into NumPy without any."""
    path = absolute(folder) / str(step)
    arrays = _read(path / item, {n: leaf.sharding for n, leaf in named_arrays(template).items()})
    try:
        restored = with_arrays(template, arrays)
    except InputError as error:
        raise InputError(f"The checkpoint {path} does not fit its run. {error}") from None
    if not lacks_sums(path / _SUMS):
        expected = _read(path / _SUMS, None).get(item, ())
        if not np.array_equal(np.asarray(array_sums(arrays)), expected):
            raise Damaged(f"The checkpoint {path} is damaged: the sums of its {item} are wrong.")
    return restored


def _read(
    path: Path, shardings: Mapping[str, jax.sharding.Sharding | None] | None
) -> dict[str, jax.Array | np.ndarray]:
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            places = shardings or dict.fromkeys(checkpointer.handler.metadata(path).tree)
            targets = {
                name: ocp.ArrayRestoreArgs(sharding=sharding)
                if sharding
                else ocp.RestoreArgs(restore_type=np.ndarray)
                for name, sharding in places.items()
            }
            return checkpointer.restore(path, ocp.args.PyTreeRestore(restore_args=targets))
    except Exception as error:  # Orbax wraps a failed read in a bare Exception
        # A bucket may answer next time, and more memory would mend a lack of it.
        may_pass = is_remote(path) or isinstance(error, MemoryError | PermissionError)
        kind = TrainingError if may_pass or "RESOURCE_EXHAUSTED" in str(error) else Damaged
        raise kind(f"Cannot read the checkpoint {path.parent}: {str(error)[:300]}") from None


@contextlib.contextmanager
def saver(
    folder: Path, done: int, keep_last: int, keep_every: int | None, kept: Sequence[int] = ()
) -> Iterator[Callable[..., None]]:
    """Yields `save(step, **items)`, which writes in the background. Leaving waits for it.

    Old checkpoints go only after a new one is complete, and unfinished ones go at the start. Those
    at the steps `kept` never go.
    """

    @contextlib.contextmanager
    def explained() -> Iterator[None]:
        try:
            yield
        except Exception as error:  # as above
            raise TrainingError(
                f"Cannot save a checkpoint in {folder}: {str(error)[:300]}\n"
                "The earlier ones are intact. Make room, and run the command again."
            ) from None

    def save(step: int, **items: PyTree) -> None:
        arrays = {name: named_arrays(tree) for name, tree in items.items()}
        arrays[_SUMS] = {name: array_sums(item) for name, item in arrays.items()}
        named = {name: ocp.args.StandardSave(item) for name, item in arrays.items()}
        with explained():
            manager.save(step, args=ocp.args.Composite(**named), force=True)

    rules = ocp.checkpoint_managers
    policies = [rules.LatestN(keep_last), rules.CustomSteps(kept)]
    if keep_every:
        policies.append(rules.EveryNSteps(keep_every))
    options = ocp.CheckpointManagerOptions(
        preservation_policy=rules.AnyPreservationPolicy(policies), cleanup_tmp_directories=True
    )
    manager = ocp.CheckpointManager(absolute(folder), options=options)
    try:
        found = manager.latest_step() or 0
        if found != done:  # or retention would delete those
            raise TrainingError(f"{folder} has step {found}, not {done}. Run the command again.")
        yield save
    finally:
        with explained():
            manager.close()
