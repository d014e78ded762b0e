"""What each benchmark times."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

from calm_jax._util.config import Bound, Count
from calm_jax._util.types import PathLike
from calm_jax.settings import common, readers
from calm_jax.settings.base import Help, Settings
from calm_jax.settings.evaluation import Samples, WindowsAtOnce

# Of the report on a device. Those that its summary needs come first.
PARTS = "kernels", "decoding", "wide", "attention", "training", "generation", "formats"

_Repeats = Annotated[Count, Help("Timed rounds, after a warm one.", "R")]
_Models = Annotated[
    str | Sequence[str],
    Help(
        "Models, or configs for ones with random weights.",
        "MODEL|CONFIG...",
        repeats=True,
        is_argument=True,
    ),
]
_Prompt = Annotated[
    str | None, Help("Repeated to fill a stored model's context. By default random.", "TEXT")
]
_Numbers = int | Sequence[int]
_Several = Annotated[int, Bound(lambda n: 2 <= n < 2**31, "at least 2 and below 2^31")]


def _numbers(text: str) -> Help:
    return Help(text, "N,N", readers.whole_numbers, repeats=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnergyLossBench(Settings):
    """The energy loss and its gradient, noise included, against the plain form."""

    positions: Annotated[Count, Help("Blocks in a batch.", "P")] = 2048
    samples: Annotated[_Several, Help("The head's draws at each position.", "N")] = 8
    targets: Annotated[Count, Help("The posterior's draws at each position.", "M")] = 100
    latent_size: Annotated[Count, Help("Numbers in a draw.", "L")] = 128
    repeats: _Repeats = 5
    seed: common.Seed = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionBench(Settings):
    """One layer's attention for one new token, in each format, against dense attention."""

    lengths: Annotated[_Numbers, _numbers("Positions. By default 1024, 2048 … 32768.")] = ()
    kv: Annotated[
        str | Sequence[str],
        Help("By default exact, k8v8, k4v4, k4v2, k3v3 and k2v2.", "KV,KV", readers.words, True),
    ] = ()
    batch_size: Annotated[Count, Help("Sequences.", "N")] = 8
    heads: Annotated[Count, Help("Heads of queries.", "N")] = 9
    kv_heads: Annotated[Count, Help("Heads of keys and values.", "N")] = 3
    head_size: Annotated[Count, Help("Numbers in a head.", "D")] = 64
    repeats: _Repeats = 9
    dtype: common.Dtype = None
    seed: common.Seed = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelsBench(Settings):
    """The vocabulary's reductions, packed products and causal attention, against plain forms."""

    rows: Annotated[Count | None, Help("Tokens: 512 on a CPU, and 8192 elsewhere.", "N")] = None
    width: Annotated[
        int | None,
        Bound(lambda n: n >= 128, "at least 128"),
        Help("Of a layer: 2048 on a CPU, and 8192 elsewhere.", "D"),
    ] = None
    vocab_size: Annotated[Count, Help("Tokens in the vocabulary.", "V")] = 128_257
    repeats: _Repeats = 5
    dtype: common.Dtype = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingBench(Settings):
    config: Annotated[
        str, Help("A YAML file, or a preset such as tiny-calm or calm-m.", is_argument=True)
    ]
    overrides: common.ConfigOverrides = ()
    batch_size: Annotated[
        int | None, Help("By default 1 window for each CPU, and 4 for each accelerator.", "N")
    ] = None
    repeats: _Repeats = 3
    dtype: common.Dtype = None
    mesh: common.Mesh = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationBench(Settings):
    """Generation with each model against the first. The first of each list stays as others vary."""

    models: _Models
    batch_size: Annotated[_Numbers, _numbers("By default 1.")] = ()
    context: Annotated[_Numbers, _numbers("Tokens in a prompt. By default 128.")] = ()
    temperature: Annotated[
        float | Sequence[float], Help("By default 1.", "T,T", readers.fractions, repeats=True)
    ] = ()
    max_new_tokens: Annotated[Count, Help("EOS ends no sequence.", "N")] = 64
    candidates: Annotated[
        int | None, Help("CALM's draws below T = 1. By default 200, or 16 by token.", "N")
    ] = None
    by_token: common.ByToken = False
    prompt: _Prompt = None
    attempts: Annotated[bool, Help("Give all sequences of a batch the same prompt.")] = False
    kv: common.Kv = "exact"
    plot: Annotated[PathLike | None, Help("Plot latency and throughput.", "PNG")] = None
    overwrite: common.Overwrite = False
    repeats: _Repeats = 3
    dtype: common.Dtype = None
    weight_dtype: common.WeightDtype = None
    seed: common.Seed = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluationBench(Settings):
    """BrierLM on one batch of windows, with each model against the first."""

    models: _Models
    window: Annotated[_Several, Help("Tokens in a window.", "TOKENS")] = 2048
    samples: Samples = 2
    batch_size: WindowsAtOnce = 1
    prompt: _Prompt = None
    repeats: _Repeats = 3
    dtype: common.Dtype = None
    seed: common.Seed = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightsBench(Settings):
    """Generation's speed and memory with each model's weights, against the first."""

    models: Annotated[
        Sequence[str],
        Help("A model, and then its compressed forms.", "MODEL...", repeats=True, is_argument=True),
    ]
    offload: Annotated[bool, Help("Also time the first with its layers in host memory.")] = False
    bfloat16: Annotated[bool, Help("Also time the first with its weights in bfloat16.")] = False
    batch_size: Annotated[_Numbers, _numbers("By default 1 and 16.")] = ()
    steps: Annotated[int, Help("Blocks that each sequence draws.", "N")] = 8
    repeats: _Repeats = 5
    dtype: common.Dtype = None
    weight_dtype: common.WeightDtype = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceBench(Settings):
    out: Annotated[PathLike, Help("The report.", "FILE.json")] = "gpu-report.json"
    part: Annotated[
        str | Sequence[str],
        Help(f"Only these, of {', '.join(PARTS)}.", "NAME,NAME", readers.words, repeats=True),
    ] = ()
    small: Annotated[bool | None, Help("The sizes. By default small on a CPU.", has_flag=False)] = (
        None
    )
    overwrite: common.Overwrite = False
