"""A run's metrics: JSON Lines, TensorBoard events, and Weights & Biases on request."""

import contextlib
import json
import math
import time
from collections.abc import Callable, Mapping

from calm_jax._store.storage import write_atomically
from calm_jax._util.paths import Path, is_file
from calm_jax._util.types import JsonObject
from calm_jax.errors import InputError
from calm_jax.io.run import EVENTS, MANIFEST, METRICS, VALIDATION
from calm_jax.train.events import Events

_FLUSH_EVERY = 2.0  # seconds, at the least


def read_metrics(run: Path, name: str = METRICS) -> list[JsonObject]:
    lines = (run / name).read_text().splitlines() if is_file(run / name) else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{run / name} is damaged ({error}). Mend or delete it.") from None


class MetricsLog(contextlib.ExitStack):
    """Continues after `step`. Later rows came from work that no checkpoint kept, and are dropped.

    The files are replaced whole, since a bucket cannot append and a kill must not cut a line.
    """

    def __init__(self, run: Path, step: int, wandb_project: str | None) -> None:
        super().__init__()
        self._run = run
        self._next_flush = 0.0
        self._lines = {
            name: [
                json.dumps(row) + "\n"
                for row in read_metrics(run, name)
                if step and row["step"] <= step
            ]
            for name in (METRICS, VALIDATION)
        }
        self._track = self._start_wandb(wandb_project) if wandb_project else None
        self._events = self.enter_context(
            contextlib.closing(Events(run / EVENTS, step + bool(step)))
        )
        self.callback(self.flush)

    def write(self, step: int, values: Mapping[str, float | str], name: str = METRICS) -> None:
        """`values` are numbers or text. One that is not finite is stored as null."""
        row = {k: v if isinstance(v, str) or math.isfinite(v) else None for k, v in values.items()}
        self._lines[name].append(json.dumps({"step": step, **row}) + "\n")
        prefix = "valid/" if name == VALIDATION else ""
        tagged = {prefix + key: value for key, value in row.items() if value is not None}
        for tag, value in tagged.items():
            self._events.add(tag, value, step)
        if self._track:
            self._track({"step": step, **tagged})
        if time.monotonic() > self._next_flush:
            self.flush()

    def flush(self) -> None:
        start = time.monotonic()
        for name, lines in self._lines.items():
            if lines or is_file(self._run / name):
                write_atomically(self._run / name, "".join(lines))
        self._events.flush()
        # However long the files grow, this takes under 1% of the time.
        self._next_flush = start + max(_FLUSH_EVERY, 200 * (time.monotonic() - start))

    def _start_wandb(self, project: str) -> Callable[[JsonObject], None]:
        import wandb

        manifest = MANIFEST.read(self._run)
        options = {"name": self._run.name, "id": manifest["id"], "config": manifest["config"]}
        tracker = self.enter_context(wandb.init(project=project, resume="allow", **options))
        tracker.define_metric("*", step_metric="step")  # its own counter cannot go back on a resume
        return tracker.log
