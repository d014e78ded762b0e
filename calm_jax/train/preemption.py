"""Notices a request to stop, so that the run can save first."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import jax
from jax.experimental import multihost_utils


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[int], bool]]:
    """Yields `should_stop(step)`, to be asked after every step. All hosts get the same answers."""
    if jax.process_count() > 1:
        yield multihost_utils.reached_preemption_sync_point  # JAX has taken SIGTERM for this
        return
    requested = threading.Event()

    def handle(number: int, _: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, previous[signal.SIGINT])  # so that Ctrl-C again ends it now

    previous = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield lambda step: requested.is_set()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
