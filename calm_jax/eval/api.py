import dataclasses
import itertools
import os
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from calm_jax._store.plots import check_plot
from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.progress import warn
from calm_jax.cache import CacheFormat
from calm_jax.core.types import exact_products
from calm_jax.data.evaluation import evaluation_text
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.eval.curve import evaluate_curve, plot_curve
from calm_jax.eval.perplexity import evaluate_perplexity
from calm_jax.eval.reconstruction import NOISE_LEVELS, evaluate_autoencoder
from calm_jax.eval.scores import Scores
from calm_jax.eval.windows import EvalSettings
from calm_jax.models import BaseAutoencoder, Calm, Model
from calm_jax.models.base import computes_in
from calm_jax.settings.base import Help, called_with
from calm_jax.settings.evaluation import Evaluating, Metric
from calm_jax.text.excerpt import Extent, Text
from calm_jax.text.readers import Reader
from calm_jax.text.tokenizer import Tokenizer

_DEFAULT_WINDOW = 256
_METRICS: dict[str, list[Metric]] = {  # the default first
    "autoencoder": ["reconstruction"],
    "block": ["brier", "perplexity"],
    "calm": ["brier", "reconstruction"],
    "transformer": ["brier", "perplexity"],
}


@dataclasses.dataclass(frozen=True)
class _Call(Evaluating):
    model: Annotated[Model, Help("From `load`, or from your own training loop.")]
    tokenizer: Annotated[Tokenizer, Help("The one that it trained with.")]
    data: Annotated[
        PathLike | Sequence[PathLike],
        Help("A prepared folder, for its validation split, or text as `prepare` takes it."),
    ]


@called_with(_Call)
def evaluate(call: _Call) -> Scores:
    """Scores a model on text, as `calm eval` does.

    Returns:
        `BrierScores`, `PerplexityScores` or `ReconstructionScores`, as the metric says.

    Example:
        ```python
        loaded = calm_jax.load("runs/calm")
        print(calm_jax.evaluate(loaded.model, loaded.tokenizer, "data/mine").brier_lm)
        ```
    """
    metric = _metric(call)
    samplers = _samplers(call, metric)
    protocol = _protocol(call, metric)
    if call.plot:
        check_plot(as_path(call.plot), call.overwrite)
    text = _read(call, protocol.extent(by_document=metric == "perplexity"))
    with exact_products(computes_in(call.model)):
        scores = _score(call, metric, samplers, *protocol.of(text))
    kv = call.kv.bits or "exact" if isinstance(call.kv, CacheFormat) else os.fspath(call.kv)
    return dataclasses.replace(scores, split=text.split, kv=kv)


def _metric(call: _Call) -> Metric:
    family = call.model.config.family
    offered = _METRICS[family]
    if call.metric and call.metric not in offered:
        why = " It has no likelihoods." if call.metric == "perplexity" else ""
        raise InputError(f"A model of kind {family} takes `metric` {' or '.join(offered)}.{why}")
    return call.metric or offered[0]


def _samplers(call: _Call, metric: Metric) -> list[Sampler]:
    temperatures, budgets = several(call.temperature), several(call.candidates)
    for_brier = temperatures, budgets, call.by_token, call.plot, call.every_offset
    if metric != "brier" and any(for_brier):
        raise InputError(
            "`temperature`, `candidates`, `by_token`, `plot` and `every_offset` go with "
            "`metric=brier`."
        )
    return [
        Sampler(temperature=float(t), candidates=n, by_token=call.by_token)
        for t, n in itertools.product(temperatures or [1], budgets or [None])
    ]


def _protocol(call: _Call, metric: Metric) -> EvalSettings:
    config = call.model.config
    context = getattr(call.model, "context", _DEFAULT_WINDOW)
    usual = min(_DEFAULT_WINDOW // config.block_size * config.block_size, context)
    window = call.window or config.trained_window or usual
    kv = CacheFormat.parse(call.kv)
    if kv.bits and metric == "reconstruction":
        raise InputError("An autoencoder has no cache. Leave out `kv`.")
    exact_tokens = (kv.exact_positions + 1) * config.block_size
    if kv.bits and window <= exact_tokens:
        warn(f"`kv` changes nothing in the first {exact_tokens} tokens. Raise `window`.")
    return EvalSettings(
        window=window,
        samples=call.samples,
        max_windows=call.max_windows,
        batch_size=call.batch_size,
        seed=call.seed,
        every_offset=call.every_offset,
        kv=kv,
    )


def _read(call: _Call, extent: Extent) -> Text:
    names = [os.fspath(name) for name in several(call.data)]
    reader = Reader.of(call)
    text = evaluation_text(names, call.tokenizer, "the model", reader, extent)
    if text.split == "train":
        warn(f"{names[0]} has no validation split, so these scores are on its training text.")
    reader.report_skipped()
    return text


def _score(
    call: _Call, metric: Metric, samplers: list[Sampler], tokens: np.ndarray, protocol: EvalSettings
) -> Scores:
    model = call.model.unstacked()
    if isinstance(model, Calm) and metric == "reconstruction":
        model = model.autoencoder
    if isinstance(model, BaseAutoencoder):
        return evaluate_autoencoder(model, call.tokenizer, tokens, protocol, NOISE_LEVELS)
    if metric == "perplexity":
        return evaluate_perplexity(model, call.tokenizer, tokens, protocol)
    points = evaluate_curve(model, call.tokenizer, tokens, protocol, samplers)
    if call.plot:
        plot_curve(points, as_path(call.plot))
    return dataclasses.replace(points[0], curve=points if len(points) > 1 else None)
