"""Tests and times everything on one accelerator, and writes one report. It needs no files."""

import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from calm_jax._store.storage import make_folder, require_ours, write_atomically
from calm_jax._util.paths import PathLike, as_path, several
from calm_jax._util.progress import stderr
from calm_jax.bench import jobs
from calm_jax.bench.decoding import LLAMA_8B, QWEN_1_5B, Formats, bench_decoding
from calm_jax.bench.doctor import check_device
from calm_jax.bench.roofline import bandwidth
from calm_jax.core.mesh import device_memory, make_mesh
from calm_jax.errors import InputError
from calm_jax.layers.config import BackboneConfig
from calm_jax.models import TransformerConfig
from calm_jax.plan.chips import GIB, peak_bandwidth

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
    wide=dataclasses.replace(_TINY, tied=False),
    calm="tiny-paper-calm",
    token="tiny-transformer",
    training=("vocab_size=256", "layers=1", "muon=false", "window=32", "batch_size=1"),
    attempts=2,
    context=8,
    new_tokens=8,
    positions=256,
)


def device_report(
    *,
    out: PathLike = "gpu-report.json",
    part: str | Sequence[str] = (),
    small: bool | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """A part that fails is reported, and the others go on. A CPU gets `small` sizes by default."""
    small = jax.default_backend() == "cpu" if small is None else small
    parts = _parts(_SMALL if small else _Sizes())
    unknown = [name for name in several(part) if name not in parts]
    if unknown:
        raise InputError(f"There is no `part` {unknown[0]!r}. Choose from {', '.join(parts)}.")
    path, device = as_path(out), jax.devices()[0].device_kind
    require_ours(path, _MARK, overwrite)
    make_folder(path.parent)
    report: dict[str, Any] = {"format_version": FORMAT_VERSION, "written_by": _MARK}
    report |= {"report": str(path), "device": device, "small": small}
    report |= {"bandwidth": bandwidth(), "bandwidth_is_measured": not peak_bandwidth(device)}
    failed, began = dict[str, str](), time.monotonic()
    for name in several(part) or parts:
        stderr.print(name.capitalize(), style="bold")
        try:
            report[name] = parts[name]()
            if not report[name].get("ok", True):
                failed[name] = "A kernel is wrong, or does not run."
        except Exception as error:  # finding such faults is what the report is for
            failed[name] = f"{type(error).__name__}: {error}"[:500]
        report |= {"failed": failed, "seconds": time.monotonic() - began}
        report["summary"] = dict(_summary(report))
        write_atomically(path, json.dumps(report, indent=1) + "\n")
        jax.clear_caches()
    return report


def _parts(sizes: _Sizes) -> dict[str, Callable[[], dict[str, Any]]]:
    """Those that the summary needs come first."""
    both = [1, sizes.attempts]

    def decoding(config: TransformerConfig, formats: list[Formats], attempts: list[int]) -> Any:
        return bench_decoding(
            config, formats, attempts=attempts, context=sizes.context, new_tokens=sizes.new_tokens
        )

    others = [Formats(weights=name) for name in _WEIGHTS] + [Formats(kv=kv) for kv in _CACHES]
    return {
        "kernels": check_device,
        "decoding": lambda: decoding(sizes.decoded, [Formats()], both),
        "wide": lambda: decoding(sizes.wide, [Formats(), Formats("4 bits")], [1]),
        "attention": lambda: _attention(sizes),
        "training": lambda: _training(sizes),
        "generation": lambda: jobs.generate(
            models=[sizes.token, sizes.calm],
            batch_size=both,
            temperature=[1.0, 0.5],
            by_token=True,
            max_new_tokens=sizes.new_tokens,
        ),
        "formats": lambda: decoding(sizes.decoded, [Formats(), *others], both),
    }


def _attention(sizes: _Sizes) -> dict[str, Any]:
    backbone = sizes.decoded.backbone
    return jobs.attention(
        lengths=sizes.positions,
        kv=["exact", "k4v2"],
        batch_size=sizes.attempts,
        heads=backbone.heads,
        kv_heads=backbone.kv_heads or backbone.heads,
        head_size=backbone.channels,
    )


def _training(sizes: _Sizes) -> dict[str, Any]:
    mesh = make_mesh(devices=jax.devices()[:1])
    overrides = f"batch_size={16 if device_memory() >= _ROOMY else 4}", *sizes.training
    token, calm = (
        jobs.train(config=name, overrides=overrides, mesh=mesh)
        for name in (sizes.token, sizes.calm)
    )
    return token | {"rows": token["rows"] + calm["rows"]}


def _summary(report: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """The main figure of each part that has run. An unknown chip has no MFU."""

    def rows(part: str) -> list[dict[str, Any]]:
        return report[part]["rows"] if part in report else []

    for row in rows("decoding"):
        yield f"Decoding at batch {row['batch_size']}, share of bandwidth", row["bandwidth_share"]
    for row in rows("wide")[1:]:
        yield "The wide model at 4 bits, speed-up over bfloat16", row["speedup"]
    if "attention" in report:
        in_use = report["attention"]["default_implementation"]
        by_kv = {row["kv"]: row for row in rows("attention") if row["implementation"] == in_use}
        exact, quantized = by_kv["exact"], by_kv["k4v2"]
        speed = exact["bytes"] / exact["seconds"]
        yield "Exact attention, share of bandwidth", speed / report["bandwidth"]
        yield "Attention on k4v2, speed-up over exact", exact["seconds"] / quantized["seconds"]
    for row in rows("training"):
        if "mfu" in row:
            yield f"Training {row['model']}, share of peak FLOPs (MFU)", row["mfu"]
        else:
            yield f"Training {row['model']}, share of measured FLOPs", row["roofline_share"]
    untempered = [row for row in rows("generation") if row["temperature"] == 1]
    for token, calm in zip(untempered[::2], untempered[1::2], strict=True):
        name = f"{calm['model']} at batch {calm['batch_size']}, speed-up over {token['model']}"
        yield f"Decoding {name}", token["seconds_per_token"] / calm["seconds_per_token"]
