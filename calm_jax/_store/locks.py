"""Keeps two commands from writing to one folder. A killed command never blocks the next."""

import contextlib
import threading
import time
import uuid
import zlib
from collections.abc import Iterator

from calm_jax._store.storage import held, make_folder
from calm_jax._util.paths import Path, create, is_remote
from calm_jax.errors import InputError

_HEARTBEAT = 10.0  # seconds


class _Taken(Exception):
    pass


@contextlib.contextmanager
def exclusive(folder: Path, name: str = ".lock") -> Iterator[None]:
    """Creates `folder`, and holds its lock of this `name`."""
    make_folder(folder)
    lock = folder / name
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_lease(lock) if is_remote(lock) else held(lock, wait=False))
        except (BlockingIOError, _Taken):
            raise InputError(
                f"Another command is writing to {folder}. Wait for it, or choose another `out`."
            ) from None
        yield


@contextlib.contextmanager
def _lease(path: Path) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps rewriting an object. One that stops has died."""

    def read() -> str | None:
        with contextlib.suppress(FileNotFoundError):
            return path.read_text()
        return None

    def write() -> None:
        path.write_text(uuid.uuid4().hex)

    def take(target: Path) -> None:
        try:
            create(target, uuid.uuid4().hex.encode())
        except FileExistsError:
            raise _Taken from None

    found = read()
    if found is not None:
        time.sleep(3 * _HEARTBEAT)
        if read() not in (found, None):
            raise _Taken
        # Of two that find the same dead lease, only the one that creates its claim removes it.
        claim = path.with_name(f"{path.name}-{zlib.crc32(found.encode()):08x}")
        take(claim)
        try:
            if read() == found:
                path.unlink()
        finally:
            claim.unlink()
    take(path)

    def beat() -> None:
        while not released.wait(_HEARTBEAT):
            with contextlib.suppress(Exception):  # the next beat may get through
                write()

    released = threading.Event()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        path.unlink(missing_ok=True)
