"""A run's metrics, as JSON Lines and as TensorBoard events."""

import json
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from calm_jax.io.run import EVENTS, METRICS
from calm_jax.storage import write_atomically


def read_metrics(run: Path) -> list[dict[str, Any]]:
    text = (run / METRICS).read_text() if (run / METRICS).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # a kill may cut the last line


class MetricsLog:
    """Appends after `step`. Later rows came from work that no checkpoint kept, and are dropped."""

    def __init__(self, run: Path, step: int) -> None:
        rows = [row for row in read_metrics(run) if row["step"] <= step]
        write_atomically(run / METRICS, "".join(json.dumps(row) + "\n" for row in rows))
        self._file = (run / METRICS).open("a", buffering=1)
        self._events = SummaryWriter(str(run / EVENTS), purge_step=step + 1, flush_secs=10)

    def write(self, step: int, values: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step, **values}) + "\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._file.close()
        self._events.close()
