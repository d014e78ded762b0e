"""TensorBoard events, written in the caller's thread.

tensorboardX's own writer has a thread that dies on a failed write, after which logging blocks for
good. Here a failure costs the rest of the events and nothing else.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator

from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from calm_jax._store.storage import make_folder
from calm_jax._util.paths import Path
from calm_jax._util.progress import warn


class Events:
    def __init__(self, folder: Path, first_step: int) -> None:
        self._writer: EventsWriter | None = None
        with self._guarded():
            make_folder(folder)
            self._writer = EventsWriter(str(folder / "events"), f".{uuid.uuid4().hex[:8]}")
        # Tells TensorBoard to forget what an earlier attempt logged from this step on.
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, tag: str, value: float | str, step: int) -> None:
        if isinstance(value, str):  # indented, so that TensorBoard reads no Markdown in it
            text = "".join(f"    {line}\n" for line in value.splitlines())
            self._write(step, summary=summary.text(tag, text))
        else:
            self._write(step, summary=summary.scalar(tag, value))

    def flush(self) -> None:
        if self._writer:
            with self._guarded():
                self._writer.flush()

    def close(self) -> None:
        if self._writer:
            with self._guarded():
                self._writer.close()

    def _write(self, step: int, **content: object) -> None:
        if self._writer:
            with self._guarded():
                self._writer.write_event(Event(wall_time=time.time(), step=step, **content))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a bucket's client has error classes of its own
            self._writer = None
            warn(f"No more TensorBoard events will be written until the next start: {error}")
