"""`evaluate`"""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from calm_jax._store.plots import check_plot
from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.progress import warn
from calm_jax._util.results import LooseResult
from calm_jax.cache import CacheFormat
from calm_jax.core.types import exact_products
from calm_jax.data.evaluation import evaluation_text
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.eval.curve import evaluate_curve, plot_curve
from calm_jax.eval.perplexity import evaluate_perplexity
from calm_jax.eval.reconstruction import NOISE_LEVELS, evaluate_autoencoder
from calm_jax.eval.windows import EvalSettings
from calm_jax.models import Model
from calm_jax.models.base import computes_in
from calm_jax.text.readers import Reader
from calm_jax.text.tokenizer import Tokenizer

_DEFAULT_WINDOW = 256
_METRICS = {  # the default first
    "autoencoder": ["reconstruction"],
    "block": ["brier", "perplexity"],
    "calm": ["brier", "reconstruction"],
    "transformer": ["brier", "perplexity"],
}


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    data: PathLike | Sequence[PathLike],
    *,
    metric: str | None = None,
    window: int | None = None,
    samples: int = 16,
    max_windows: int | None = None,
    every_offset: bool = False,
    temperature: float | Sequence[float] = (),
    candidates: int | Sequence[int] = (),
    by_token: bool = False,
    plot: PathLike | None = None,
    overwrite: bool = False,
    kv: CacheFormat | PathLike = "exact",
    batch_size: int = 8,
    seed: int = 0,
    **reading: Any,
) -> LooseResult:
    """Scores a model on text, as `calm eval` does.

    Args:
        model: From `load`, or from your own training loop.
        tokenizer: The one that it trained with.
        data: A prepared folder, for its validation split, or text as `prepare` takes it.
        metric: "brier", "perplexity" or "reconstruction". By default the first that suits it.
        window: In tokens. By default the one that it trained on, or else 256.
        samples: Draws at each position.
        max_windows: Scores only the first so many.
        every_offset: Whether to score after every token, and not only at the starts of blocks.
        temperature: Several give the accuracy–collision curve.
        candidates: CALM's draws for a block. Several also give a curve.
        by_token: Whether CALM sharpens each token in turn.
        plot: A PNG to draw the curve in.
        overwrite: Whether that may replace a file that came from elsewhere.
        kv: The format of the cache from which each position reads its past.
        batch_size: Windows at a time.
        seed: Of the draws.
        **reading: How text is read, as for `prepare`: `text_field`, `prompt_field`,
            `completion_field`, `chat`, `encoding` and `skip_broken`.

    Returns:
        `brier` (four values, in percent), `brier_stderr`, `brier_lm` and `brier_by_start`; or
        `perplexity`; or `reconstruction_accuracy`.

    Example:
        ```python
        loaded = calm_jax.load("runs/calm")
        print(calm_jax.evaluate(loaded.model, loaded.tokenizer, "data/mine").brier_lm)
        ```
    """
    config, format, reader = model.config, CacheFormat.parse(kv), Reader(**reading)
    metric = _metric(metric, config.family)
    temperatures, budgets = several(temperature), several(candidates)
    if metric != "brier" and any((temperatures, budgets, by_token, plot, every_offset)):
        raise InputError(
            "`temperature`, `candidates`, `by_token`, `plot` and `every_offset` go with "
            "`metric=brier`."
        )
    if format.bits and metric == "reconstruction":
        raise InputError("An autoencoder has no cache. Leave out `kv`.")
    if samples < 2 or batch_size < 1 or (max_windows is not None and max_windows < 1):
        raise InputError("`samples` starts at 2, and `batch_size` and `max_windows` at 1.")
    if plot:
        check_plot(as_path(plot), overwrite)
    samplers = [
        Sampler(temperature=float(t), candidates=n, by_token=by_token)
        for t, n in itertools.product(temperatures or [1], budgets or [None])
    ]
    usual = min(
        _DEFAULT_WINDOW // config.block_size * config.block_size,
        getattr(model, "context", _DEFAULT_WINDOW),
    )
    settings = EvalSettings(
        window=window or config.trained_window or usual,
        samples=samples,
        max_windows=max_windows,
        batch_size=batch_size,
        seed=seed,
        every_offset=every_offset,
        kv=format,
    )
    if format.bits and settings.window <= (
        unseen := (format.exact_positions + 1) * config.block_size
    ):
        warn(f"`kv` changes nothing in the first {unseen} tokens. Raise `window`.")
    names, extent = [*map(os.fspath, several(data))], settings.extent(metric == "perplexity")
    text = evaluation_text(names, tokenizer, "the model", reader, extent)
    if text.split == "train":
        warn(f"{names[0]} has no validation split, so these scores are on its training text.")
    reader.report_skipped()
    inputs = tokenizer, *settings.of(text)
    scored: Any = model.unstacked()
    with exact_products(computes_in(model)):
        if metric == "reconstruction":
            autoencoder = getattr(scored, "autoencoder", scored)
            result = evaluate_autoencoder(autoencoder, *inputs, NOISE_LEVELS)
        elif metric == "perplexity":
            result = evaluate_perplexity(scored, *inputs)
        else:
            points = evaluate_curve(scored, *inputs, samplers)
            result = {**points[0], "curve": points} if len(points) > 1 else points[0]
    if plot:
        plot_curve(points, as_path(plot))
    name = format.bits or "exact" if isinstance(kv, CacheFormat) else os.fspath(kv)
    return LooseResult({**result, "split": text.split, "kv": name}, metric=metric)


def _metric(metric: str | None, family: str) -> str:
    offered = _METRICS[family]
    if metric and metric not in offered:
        why = " It has no likelihoods." if metric == "perplexity" else ""
        raise InputError(f"A model of kind {family} takes `metric` {' or '.join(offered)}.{why}")
    return metric or offered[0]
