"""Trains and scores each cell of a sweep, once."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from calm_jax._store.digests import digest_of
from calm_jax._store.locks import exclusive
from calm_jax._store.manifests import Manifest
from calm_jax._store.storage import require_empty
from calm_jax._util.paths import Path
from calm_jax._util.progress import stderr, warn
from calm_jax.core.hosts import on_leader
from calm_jax.data.evaluation import MAX_TOKENS, evaluation_text
from calm_jax.data.shards import Mixture
from calm_jax.errors import Diverged
from calm_jax.eval.api import evaluate
from calm_jax.eval.brier import ORDERS
from calm_jax.io.load import load
from calm_jax.io.run import MANIFEST as RUN_MANIFEST
from calm_jax.models import BaseAutoencoder
from calm_jax.models.base import HasLogits
from calm_jax.settings.evaluation import Metric
from calm_jax.sweep.grid import RunConfig, SweepCell
from calm_jax.sweep.report import write_report
from calm_jax.text.excerpt import Extent, Text
from calm_jax.text.readers import Reader
from calm_jax.train.api import train_model
from calm_jax.train.config import EDITION, edition_of

MANIFEST = Manifest("calm-sweep.json", version=1)


def _leaves_out_tokens(scores: dict[str, Any]) -> bool:
    """The first two releases scored only the first four tokens of a block."""
    return "brier" in scores and scores["block_size"] > ORDERS and "brier_by_start" not in scores


@dataclasses.dataclass(frozen=True)
class Sweep:
    data: Mixture
    valid: Sequence[str]  # the text to score on
    out: Path
    mesh: Mesh
    autoencoder: Path | None

    def run(self, cells: Sequence[SweepCell]) -> dict[str, Any]:
        with contextlib.ExitStack() as lock:
            on_leader(lambda: lock.enter_context(exclusive(self.out)))
            stored = on_leader(self._open)
            if self._text(Extent(1, None)).split == "train":
                warn(f"{self.valid[0]} has no validation split, so scores are on training text.")
            rows = []
            for number, cell in enumerate(cells, 1):
                where = ", ".join(f"{axis}={label}" for axis, label in cell.labels.items())
                stderr.print(f"{number}/{len(cells)}  {where}", style="bold")
                rows.append({"labels": cell.labels, **self._outcome(cell, stored)})
                paths = on_leader(lambda: self._save(stored, rows))
                jax.clear_caches()  # no two cells share a program
        return {"cells": rows, **paths}

    def _open(self) -> dict[str, Any]:
        if not MANIFEST.is_in(self.out):
            require_empty(self.out, "sweep")
            MANIFEST.write(self.out, {"presets": EDITION, "scores": {}})
        return MANIFEST.read(self.out)["scores"]

    def _save(self, stored: dict[str, Any], rows: list[dict[str, Any]]) -> dict[str, str]:
        MANIFEST.write(
            self.out, {"presets": edition_of(MANIFEST, self.out) or EDITION, "scores": stored}
        )
        return write_report(rows, self.out)

    def _outcome(self, cell: SweepCell, stored: dict[str, Any]) -> dict[str, Any]:
        """Finished runs are opened again, so that they refuse other data."""
        run, is_calm = self.out / cell.folder, cell.model.resolve().model.family == "calm"
        frozen = self.autoencoder if is_calm or "config" not in cell.labels else None
        try:
            if cell.autoencoder:
                self._train(cell.autoencoder, frozen := self.out / cell.autoencoder_folder, None)
            trained = self._train(cell.model, run, frozen)
        except Diverged as error:
            warn(str(error))
            return {"status": "diverged", "path": str(run)}
        request = json.dumps(
            [cell.folder, on_leader(lambda: self._contents(run)), cell.scoring.to_dict()]
        )
        if request not in stored or _leaves_out_tokens(stored[request]):
            stored[request] = self._score(cell, run)
        return {"status": "done", **stored[request], **trained}

    def _train(self, recipe: RunConfig, run: Path, autoencoder: Path | None) -> dict[str, Any]:
        folders = [corpus.folder for corpus in self.data.corpora]
        config = recipe.resolve()
        if not self.autoencoder:  # a poor one of the sweep's own is a result, and is in its table
            config = dataclasses.replace(config, min_reconstruction=0)
        summary = train_model(config, folders, run, autoencoder=autoencoder, mesh=self.mesh)
        return {key: value for key, value in summary.items() if key != "tokens"}

    def _contents(self, run: Path) -> list[Any]:
        """What a score comes from. A run that is trained anew has a new id."""
        return [RUN_MANIFEST.read(run)["id"], self._text_digest]

    @functools.cached_property
    def _text_digest(self) -> str:
        tokens = self._text(Extent(MAX_TOKENS, None)).tokens
        return digest_of(tokens.tobytes(), 16)

    def _text(self, extent: Extent) -> Text:
        name = str(self.data.corpora[0].folder)
        return evaluation_text(self.valid, self.data.tokenizer, name, Reader(), extent)

    def _score(self, cell: SweepCell, run: Path) -> dict[str, Any]:
        with jax.set_mesh(self.mesh):
            loaded = load(run)
            model, scores = loaded.model, dict[str, Any]()
            metrics: list[Metric] = [
                "perplexity" if isinstance(model, HasLogits) else "reconstruction"
            ]
            if not isinstance(model, BaseAutoencoder):
                metrics.append("brier")
            for metric in metrics:
                scores |= evaluate(
                    model, loaded.tokenizer, self.valid, metric=metric, **cell.scoring.to_dict()
                )
        return scores
