"""Several processes as one job. With one process, each function here is trivial."""

import json
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from calm_jax._util.types import Json
from calm_jax.errors import InputError, TrainingError


def connect(
    *, detect: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Joins the job before JAX first uses a device. Only `detect` asks the cluster about it."""
    given = [value is not None for value in (coordinator, processes, process_id)]
    if coordinator is not None and processes is not None and process_id is not None:
        if process_id >= processes or not coordinator.rpartition(":")[2].isdecimal():
            raise InputError("`coordinator` is HOST:PORT, and `process_id` is below `processes`.")
        is_local = coordinator.startswith(("127.", "localhost:", "[::1]"))
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            # A host's name may mean a loopback address to the host itself, so it is not bound.
            coordinator_bind_address=coordinator if is_local else None,
        )
    elif any(given):
        raise InputError("`coordinator`, `processes` and `process_id` go together.")
    elif detect:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(
                f"`distributed` found no TPU pod or Slurm job ({error}) Elsewhere, give "
                "`coordinator`, `processes` and `process_id`."
            ) from None
    if jax.process_count() > 1 and jax.default_backend() == "cpu":
        # Only the leader fills the cache, and its cached program deadlocks with a peer's fresh one.
        jax.config.update("jax_enable_compilation_cache", False)


def is_leader() -> bool:
    """The one process that writes everything but checkpoints."""
    return jax.process_index() == 0


def on_every_host(function: Callable[[], Json]) -> list[Json]:
    """Each host's result, which must be JSON. If one host is refused, all are, and none hangs."""
    if jax.process_count() == 1:
        return [function()]
    try:
        outcome = {"result": function()}
    except Exception as error:  # the others must hear of it, whatever it is
        outcome = {"error": str(error) or repr(error), "input": isinstance(error, InputError)}
    message = np.frombuffer(json.dumps(outcome).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    padded = np.pad(message, (0, longest - len(message)), constant_values=ord(" "))
    outcomes = [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]
    for outcome in outcomes:
        if "error" in outcome:
            raise (InputError if outcome["input"] else TrainingError)(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def on_leader(function: Callable[[], Json]) -> Json:
    """The leader's result or error, on every host."""
    return on_every_host(lambda: function() if is_leader() else None)[0]
