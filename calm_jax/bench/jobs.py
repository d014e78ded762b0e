"""Each benchmark, from its options to its rows."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from calm_jax._store.plots import check_plot
from calm_jax._util.overrides import Overrides, read_overrides, without_none
from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.progress import progress, warn
from calm_jax.bench.attention import bench_attention
from calm_jax.bench.energy_loss import bench_energy_loss
from calm_jax.bench.inference import evaluation, generation
from calm_jax.bench.kernels import bench_kernels
from calm_jax.bench.models import Subject, open_subjects
from calm_jax.bench.plot import plot_generation
from calm_jax.bench.training import training
from calm_jax.bench.weights import bench_weights
from calm_jax.bench.workload import conditions, measure
from calm_jax.cache import CacheFormat
from calm_jax.core.mesh import as_mesh
from calm_jax.core.types import compute_dtype, exact_products
from calm_jax.decode.sampler import Sampler
from calm_jax.errors import InputError
from calm_jax.eval.brier import ORDERS
from calm_jax.io.load import load
from calm_jax.plan.chips import peak_flops
from calm_jax.train.config import load_config

Numbers = int | Sequence[int]

energy_loss = functools.partial(
    bench_energy_loss, positions=2048, samples=8, targets=100, latent_size=128, repeats=5, seed=0
)


def attention(
    *,
    lengths: Numbers = (),
    kv: str | Sequence[str] = (),
    batch_size: int = 8,
    heads: int = 9,
    kv_heads: int = 3,
    head_size: int = 64,
    repeats: int = 9,
    dtype: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    sizes = several(lengths) or [2**n for n in range(10, 16)]
    if heads % kv_heads or not min(sizes):
        raise InputError("`kv_heads` must divide `heads`, and `lengths` start at 1.")
    formats = several(kv) or ["exact", "k8v8", "k4v4", "k4v2", "k3v3", "k2v2"]
    shape = {"batch": batch_size, "heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    others: Any = {"dtype": compute_dtype(dtype), "repeats": repeats, "seed": seed}
    found = bench_attention(
        lengths=sizes, formats=list(dict.fromkeys(formats)), shape=shape, **others
    )
    return {"shape": shape, **found}


def kernels(
    *,
    rows: int | None = None,
    width: int | None = None,
    vocab_size: int = 128_257,
    repeats: int = 5,
    dtype: str | None = None,
) -> dict[str, Any]:
    precision = compute_dtype(dtype)
    found = bench_kernels(rows, width, vocab_size, precision, repeats)
    return {**conditions(precision, repeats), "rows": found}


def train(
    *,
    config: str,
    overrides: Overrides = (),
    batch_size: int | None = None,
    repeats: int = 3,
    dtype: str | None = None,
    mesh: str | Mesh | None = None,
) -> dict[str, Any]:
    devices, flags = as_mesh(mesh), {"batch_size": batch_size, "dtype": dtype}
    usual = f"batch_size={devices.size * (1 if jax.default_backend() == 'cpu' else 4)}"
    resolved = load_config(config, read_overrides([usual], overrides, without_none(flags)))
    with exact_products(precision := compute_dtype(resolved.dtype)):
        [row] = measure([training(config, resolved, devices)], precision, repeats)
    result = {**conditions(precision, repeats), "rows": [row]}
    if peak := peak_flops(result["device"]):
        row["mfu"] = row["flops_per_device"] / row["seconds"] / peak
    return result


def generate(
    *,
    models: str | Sequence[str],
    batch_size: Numbers = (),
    context: Numbers = (),
    temperature: float | Sequence[float] = (),
    max_new_tokens: int = 64,
    candidates: int | None = None,
    by_token: bool = False,
    prompt: str | None = None,
    attempts: bool = False,
    kv: PathLike = "exact",
    plot: PathLike | None = None,
    overwrite: bool = False,
    repeats: int = 3,
    dtype: str | None = None,
    weight_dtype: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """The first value of each list stays while the others vary."""
    axes = [several(batch_size) or [1], several(context) or [128], several(temperature) or [1.0]]
    if not min(axes[0] + axes[1]):
        raise InputError("`batch_size` and `context` start at 1.")
    if plot:
        check_plot(as_path(plot), overwrite)
    precision, format = compute_dtype(dtype), CacheFormat.parse(kv)
    subjects = open_subjects(
        several(models), dtype, seed, for_decoding=True, param_dtype=weight_dtype
    )
    first, rows = [axis[0] for axis in axes], []
    points = [(*first[:n], x, *first[n + 1 :]) for n, axis in enumerate(axes) for x in axis]

    def workload(subject: Subject, batch: int, length: int, warmth: float) -> Any:
        sampler = Sampler(temperature=warmth, candidates=candidates, by_token=by_token)
        prompts = subject.tokens(batch, length, prompt, seed)
        prompts = prompts[[0] * batch] if attempts else prompts
        return generation(subject, prompts, max_new_tokens, sampler, kv=format)

    with progress("Timing", len(set(points))) as advance:
        for point in dict.fromkeys(points):
            rows += measure([workload(one, *point) for one in subjects], precision, repeats)
            advance(1)
    try:
        if plot:
            plot_generation(rows, as_path(plot))
    except OSError as error:  # which must not lose the figures
        warn(f"The plot was not written: {error}")
    return {**conditions(precision, repeats), "rows": rows}


def evaluate(
    *,
    models: str | Sequence[str],
    window: int = 2048,
    samples: int = 2,
    batch_size: int = 1,
    prompt: str | None = None,
    repeats: int = 3,
    dtype: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    with exact_products(precision := compute_dtype(dtype)):
        workloads = [
            evaluation(subject, subject.tokens(batch_size, window + ORDERS, prompt, seed), samples)
            for subject in open_subjects(several(models), dtype, seed, for_decoding=False)
        ]
        return {**conditions(precision, repeats), "rows": measure(workloads, precision, repeats)}


def weights(
    *,
    models: Sequence[str],
    offload: bool = False,
    bfloat16: bool = False,
    batch_size: Numbers = (),
    steps: int = 8,
    repeats: int = 5,
    dtype: str | None = None,
    weight_dtype: str | None = None,
) -> dict[str, Any]:
    if not min(sizes := several(batch_size) or [1, 16]):
        raise InputError("`batch_size` starts at 1.")
    precision, first = compute_dtype(dtype), several(models)[0]
    open_model = functools.partial(load, dtype=dtype, param_dtype=weight_dtype, for_decoding=True)
    loaded: dict[str, Any] = {str(name): open_model(name).model for name in several(models)}
    if bfloat16:
        loaded[f"{first}, bfloat16"] = open_model(first, param_dtype="bfloat16").model
    if offload:
        loaded[f"{first}, offloaded"] = open_model(first, offload=True).model
    result = bench_weights(loaded, batch_sizes=sizes, steps=steps, repeats=repeats)
    return {**result, "dtype": precision.name}
