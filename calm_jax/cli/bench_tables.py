"""Each benchmark's result as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from calm_jax.cli.doctor import describe_checks
from calm_jax.cli.output import columns

if TYPE_CHECKING:
    from calm_jax.bench.attention import AttentionTimings
    from calm_jax.bench.decoding import DecodingTimings
    from calm_jax.bench.device_report import DeviceReport
    from calm_jax.bench.energy_loss import EnergyLossTimings
    from calm_jax.bench.inference import EvaluationRow, GenerationRow
    from calm_jax.bench.kernels import KernelRow
    from calm_jax.bench.training import TrainingRow
    from calm_jax.bench.weights import WeightsRow, WeightsTimings
    from calm_jax.bench.workload import Rival, Timings
    from calm_jax.kernels.timing import Times

Row = TypeVar("Row")
RivalRow = TypeVar("RivalRow", bound="Rival")
Cells = dict[str, str]  # of one row, by their headings


def _table(rows: Iterable[Row], cells: Callable[[Row], Cells]) -> str:
    lines = [cells(row) for row in rows]
    return columns([list(lines[0]), *(list(line.values()) for line in lines)])


def _milliseconds(times: Times) -> Cells:
    return {
        "ms": f"{1e3 * times.seconds:,.2f}",
        "Range": f"{1e3 * times.min_seconds:,.2f} to {1e3 * times.max_seconds:,.2f}",
    }


def _rivals(title: str, timed: Timings[RivalRow], own: Callable[[RivalRow], Cells]) -> str:
    def cells(row: RivalRow) -> Cells:
        return {
            **own(row),
            **_milliseconds(row),
            "Speed-up": f"{row.speedup:.2f}×",
            "Of roofline": f"{row.roofline_share:.0%}",
            "Compiling, s": f"{row.compile_seconds:.1f}",
        }

    flops, size = timed.roofline.values()
    return (
        f"{title} on {timed.device}, {timed.dtype}; median of {timed.repeats}\n"
        f"Measured roofline: {flops / 1e9:,.0f} GFLOP/s and {size / 1e9:,.1f} GB/s\n"
    ) + _table(timed.rows, cells)


def training(timed: Timings[TrainingRow]) -> str:
    def cells(row: TrainingRow) -> Cells:
        shown = {
            "Model": row.model,
            "Batch": str(row.batch_size),
            "Window": str(row.window),
            "Tokens/s": f"{row.tokens_per_second:,.2f}",
            "Peak MB": f"{row.peak_bytes / 1e6:,.2f}",
        }
        if row.mfu is not None:
            shown["MFU"] = f"{row.mfu:.1%}"
        return shown

    return _rivals("A training step", timed, cells)


def generation(timed: Timings[GenerationRow]) -> str:
    def cells(row: GenerationRow) -> Cells:
        shown = {
            "Model": row.model,
            "Batch": str(row.batch_size),
            "Context": str(row.context),
            "T": f"{row.temperature:.2f}",
            "ms/prompt": f"{1e3 * row.seconds_per_prompt:,.2f}",
            "ms/token": f"{1e3 * row.seconds_per_token:,.2f}",
            "Tokens/s": f"{row.tokens_per_second:,.2f}",
        }
        if any(other.fallback_rate for other in timed.rows):
            shown["Fell back"] = f"{row.fallback_rate:.1%}"
        return shown

    return _rivals(f"{timed.rows[0].new_tokens} new tokens", timed, cells)


def evaluation(timed: Timings[EvaluationRow]) -> str:
    first = timed.rows[0]
    return _rivals(
        f"BrierLM of {first.batch_size} × {first.window} tokens with {first.samples} samples",
        timed,
        lambda row: {"Model": row.model, "Tokens/s": f"{row.tokens_per_second:,.2f}"},
    )


def kernels(timed: Timings[KernelRow]) -> str:
    return _rivals("Kernels", timed, lambda row: {"Work": row.work, "Form": row.form})


def weights(timed: WeightsTimings) -> str:
    def cells(row: WeightsRow) -> Cells:
        tokens = row.tokens_per_second * row.seconds
        return {
            "Batch": str(row.batch_size),
            "Model": row.model,
            "Resident MB": f"{row.resident_bytes / 1e6:.1f}",
            "Temporary MB": f"{(row.temporary_bytes or 0) / 1e6:.1f}",
            "Tokens/s": f"{row.tokens_per_second:,.1f}",
            "Range": f"{tokens / row.max_seconds:,.1f} to {tokens / row.min_seconds:,.1f}",
            "Speed-up": f"{row.speedup:.2f}×",
        }

    title = f"Decoding on {timed.device}, {timed.dtype}: {timed.steps} steps"
    return f"{title}; median of {timed.repeats}\n{_table(timed.rows, cells)}"


def energy_loss(timed: EnergyLossTimings) -> str:
    def cells(name: str) -> Cells:
        form = timed.forms[name]
        return {
            "Form": name,
            **_milliseconds(form),
            "Speed-up": f"{form.speedup:.1f}×",
            "Temporary MB": f"{(form.temporary_bytes or 0) / 1e6:.0f}",
            "Gradient error": f"{form.gradient_error:.1e}",
        }

    title = f"Energy loss and gradient on {timed.device}, float32: {_sides(timed.shape)}"
    return (
        f"{title}; median of {timed.repeats}\n{_table(timed.forms, cells)}\n"
        f"Training uses: {timed.used_in_training}"
    )


def attention(timed: AttentionTimings) -> str:
    table = _table(
        timed.rows,
        lambda row: {
            "Positions": str(row.length),
            "Cache": row.kv,
            "Kernel": row.implementation,
            "MB": f"{row.bytes / 1e6:.1f}",
            **_milliseconds(row),
            "Speed-up": f"{row.speedup:.2f}×",
        },
    )
    title = f"Attention on {timed.device}, {timed.dtype}: {_sides(timed.shape)}"
    return f"{title}; median of {timed.repeats}\n{table}"


def _sides(shape: dict[str, int]) -> str:
    return ", ".join(f"{name} {size}" for name, size in shape.items())


def device(report: DeviceReport) -> str:
    sections = [describe_checks(report.kernels.checks)] if report.kernels else []
    sections += [_decoding(part) for part in (report.decoding, report.wide) if part]
    if report.training:
        sections.append(training(report.training))
    if report.generation:
        sections.append(generation(report.generation))
    if report.formats:
        sections.append(_decoding(report.formats))
    sections.append(_summary(report))
    sections += [f"{name} FAILED: {why}" for name, why in report.failed.items()]
    return "\n\n".join(sections)


def _decoding(timed: DecodingTimings) -> str:
    table = _table(
        timed.rows,
        lambda row: {
            "Weights": row.weights,
            "Cache": row.kv,
            "Attempts": str(row.batch_size),
            "MB": f"{row.resident_bytes / 1e6:,.1f}",
            "ms/step": f"{1e3 * row.seconds_per_token:.2f}",
            "Tokens/s": f"{row.tokens_per_second:,.0f}",
            "Speed-up": f"{row.speedup:.2f}×",
            "Bandwidth": f"{row.bandwidth_share:.0%}",
        },
    )
    title = "Decoding {layers} layers of width {width}".format(**timed.config["backbone"])
    return f"{title}, in {timed.dtype}\n{table}"


def _summary(report: DeviceReport) -> str:
    source = "as measured" if report.bandwidth_is_measured else "by its maker"
    sizes = ", at small sizes" if report.small else ""
    title = f"{report.device}{sizes}: {report.bandwidth / 1e9:,.0f} GB/s {source}"
    rows = [
        f"{value:7.2f}×  {name}" if "speed-up" in name else f"{value:8.0%}  {name}"
        for name, value in report.summary.items()
    ]
    return "\n".join([title, *rows])
