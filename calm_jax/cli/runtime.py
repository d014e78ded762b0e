"""Settings of the whole process, which a command may make and a library may not."""

import functools
import logging
import os
import sys

from calm_jax._util.progress import stderr

_CACHE = "JAX_COMPILATION_CACHE_DIR"


def _default_cache() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(home, "calm-jax", "xla")


def set_library_defaults() -> None:
    """Call before importing JAX. The user's own settings win."""
    os.environ.setdefault(_CACHE, _default_cache())
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def compile_without_a_tpu() -> None:
    """Keeps libtpu from asking a cloud metadata server what it runs on."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE="v5litepod-4",
    )


@functools.cache
def prepare_for_several_hosts() -> None:
    """Call before importing JAX."""
    # Only the leader fills the cache, so one that hosts do not share would put them out of step.
    if os.environ.get(_CACHE) == _default_cache():
        del os.environ[_CACHE]
    # What native libraries print, such as Gloo's greetings, goes to stderr and not into JSON.
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)


def shorten_library_logs() -> None:
    """Orbax logs a failed save with a traceback for each of its threads, burying our message."""
    for name in "absl", "asyncio", "concurrent.futures":
        logging.getLogger(name).addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    record.exc_info = None
    return True


def join_hosts(
    distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> None:
    """Call before importing JAX."""
    if distributed or coordinator:
        prepare_for_several_hosts()
    from calm_jax.core import hosts

    hosts.connect(
        detect=distributed, coordinator=coordinator, processes=processes, process_id=process_id
    )
    stderr.quiet = not hosts.is_leader()
