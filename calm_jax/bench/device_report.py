"""Tests and times everything on one accelerator, and writes one report. It needs no files."""

import dataclasses
import json
import time
from collections.abc import Iterator
from dataclasses import replace

import jax

from calm_jax._store.storage import make_folder, require_ours, write_atomically
from calm_jax._util.paths import as_path, several
from calm_jax._util.progress import stderr
from calm_jax._util.results import Result, result
from calm_jax.bench.attention import AttentionTimings, bench_attention
from calm_jax.bench.decoding import LLAMA_8B, QWEN_1_5B, DecodingTimings, Formats, bench_decoding
from calm_jax.bench.doctor import DeviceCheck, check_device
from calm_jax.bench.inference import GenerationRow, bench_generation
from calm_jax.bench.roofline import bandwidth
from calm_jax.bench.training import TrainingRow, bench_training
from calm_jax.bench.workload import Timings
from calm_jax.core.mesh import device_memory, make_mesh
from calm_jax.errors import InputError
from calm_jax.layers.config import BackboneConfig
from calm_jax.models import TransformerConfig
from calm_jax.plan.chips import GIB, peak_bandwidth
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import PARTS, DeviceBench

FORMAT_VERSION = 2

_MARK = "calm bench gpu"
_WEIGHTS = "lossless", "8 bits", "4 bits", "dfloat11"
_CACHES = "k8v8", "k4v4", "k4v2", "k3v3", "k2v2"
_ROOMY = 28 * GIB  # a device with this much trains on 16 windows at a time, and any other on 4


@dataclasses.dataclass(frozen=True)
class _Sizes:
    decoded: TransformerConfig = QWEN_1_5B
    wide: TransformerConfig = LLAMA_8B
    calm: str = "calm-m"
    token: str = "transformer-s"
    training: tuple[str, ...] = ()  # overrides
    attempts: int = 64
    context: int = 512
    new_tokens: int = 128
    positions: int = 8192  # of each attempt, for attention alone


_TINY = TransformerConfig(
    vocab_size=256,
    tied=True,
    backbone=BackboneConfig(layers=1, width=128, feed_forward=128, heads=2, kv_heads=1),
)
_SMALL = _Sizes(
    decoded=_TINY,
    wide=replace(_TINY, tied=False),
    calm="tiny-paper-calm",
    token="tiny-transformer",
    training=("vocab_size=256", "layers=1", "muon=false", "window=32", "batch_size=1"),
    attempts=2,
    context=8,
    new_tokens=8,
    positions=256,
)


@result
class DeviceReport(Result):
    format_version: int = FORMAT_VERSION
    written_by: str = _MARK
    report: str  # its path
    device: str
    small: bool
    bandwidth: float
    bandwidth_is_measured: bool
    failed: dict[str, str] = dataclasses.field(default_factory=dict)  # why, for each such part
    seconds: float = 0
    summary: dict[str, float] = dataclasses.field(default_factory=dict)
    kernels: DeviceCheck | None = None
    decoding: DecodingTimings | None = None
    wide: DecodingTimings | None = None
    attention: AttentionTimings | None = None
    training: Timings[TrainingRow] | None = None
    generation: Timings[GenerationRow] | None = None
    formats: DecodingTimings | None = None


@called_with(DeviceBench)
def device_report(settings: DeviceBench) -> DeviceReport:
    """A part that fails is reported, and the others go on."""
    parts = several(settings.part) or PARTS
    unknown = [name for name in parts if name not in PARTS]
    if unknown:
        raise InputError(f"There is no `part` {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    path, device = as_path(settings.out), jax.devices()[0].device_kind
    require_ours(path, _MARK, settings.overwrite)
    make_folder(path.parent)
    report = DeviceReport(
        report=str(path),
        device=device,
        small=jax.default_backend() == "cpu" if settings.small is None else settings.small,
        bandwidth=bandwidth(),
        bandwidth_is_measured=not peak_bandwidth(device),
    )
    began = time.monotonic()
    for name in parts:
        stderr.print(name.capitalize(), style="bold")
        try:
            report = _with_part(report, name, _SMALL if report.small else _Sizes())
        except Exception as error:  # finding such faults is what the report is for
            report.failed[name] = f"{type(error).__name__}: {error}"[:500]
        if report.kernels and not report.kernels.ok:
            report.failed["kernels"] = "A kernel is wrong, or does not run."
        seconds = time.monotonic() - began
        report = replace(report, seconds=seconds, summary=dict(_summary(report)))
        write_atomically(path, json.dumps(report, indent=1) + "\n")
        jax.clear_caches()
    return report


def _with_part(report: DeviceReport, name: str, sizes: _Sizes) -> DeviceReport:
    def decode(config: TransformerConfig, others: list[Formats], *attempts: int) -> DecodingTimings:
        formats = [Formats(), *others]
        return bench_decoding(
            config, formats, attempts=attempts, context=sizes.context, new_tokens=sizes.new_tokens
        )

    match name:
        case "kernels":
            return replace(report, kernels=check_device())
        case "decoding":
            return replace(report, decoding=decode(sizes.decoded, [], 1, sizes.attempts))
        case "wide":
            return replace(report, wide=decode(sizes.wide, [Formats("4 bits")], 1))
        case "attention":
            return replace(report, attention=_attention(sizes))
        case "training":
            return replace(report, training=_training(sizes))
        case "generation":
            return replace(report, generation=_generation(sizes))
        case _:
            others = [Formats(weights=w) for w in _WEIGHTS] + [Formats(kv=kv) for kv in _CACHES]
            return replace(report, formats=decode(sizes.decoded, others, 1, sizes.attempts))


def _generation(sizes: _Sizes) -> Timings[GenerationRow]:
    return bench_generation(
        models=[sizes.token, sizes.calm],
        batch_size=[1, sizes.attempts],
        temperature=[1.0, 0.5],
        by_token=True,
        max_new_tokens=sizes.new_tokens,
    )


def _attention(sizes: _Sizes) -> AttentionTimings:
    backbone = sizes.decoded.backbone
    return bench_attention(
        lengths=sizes.positions,
        kv=["exact", "k4v2"],
        batch_size=sizes.attempts,
        heads=backbone.heads,
        kv_heads=backbone.kv_heads or backbone.heads,
        head_size=backbone.channels,
    )


def _training(sizes: _Sizes) -> Timings[TrainingRow]:
    mesh = make_mesh(devices=jax.devices()[:1])
    overrides = f"batch_size={16 if device_memory() >= _ROOMY else 4}", *sizes.training
    token, calm = (
        bench_training(config=name, overrides=overrides, mesh=mesh)
        for name in (sizes.token, sizes.calm)
    )
    return replace(token, rows=[*token.rows, *calm.rows])


def _summary(report: DeviceReport) -> Iterator[tuple[str, float]]:
    """The main figure of each part that has run. An unknown chip has no MFU."""
    if report.decoding:
        for row in report.decoding.rows:
            yield f"Decoding at batch {row.batch_size}, share of bandwidth", row.bandwidth_share
    if report.wide:
        yield "The wide model at 4 bits, speed-up over bfloat16", report.wide.rows[1].speedup
    if report.attention:
        in_use = report.attention.default_implementation
        by_kv = {row.kv: row for row in report.attention.rows if row.implementation == in_use}
        exact, quantized = by_kv["exact"], by_kv["k4v2"]
        yield "Exact attention, share of bandwidth", exact.bytes / exact.seconds / report.bandwidth
        yield "Attention on k4v2, speed-up over exact", exact.seconds / quantized.seconds
    if report.training:
        for step in report.training.rows:
            if step.mfu is None:
                yield f"Training {step.model}, share of measured FLOPs", step.roofline_share
            else:
                yield f"Training {step.model}, share of peak FLOPs (MFU)", step.mfu
    if report.generation:
        untempered = [row for row in report.generation.rows if row.temperature == 1]
        for token, calm in zip(untempered[::2], untempered[1::2], strict=True):
            name = f"{calm.model} at batch {calm.batch_size}, speed-up over {token.model}"
            yield f"Decoding {name}", token.seconds_per_token / calm.seconds_per_token
