"""Continuous Autoregressive Language Models in JAX.

The public interface is `__all__`, here and in `answers`, `errors` and `harness`. Each name is
imported when it is first used, so `import calm_jax` does not load JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from calm_jax import answers as answers
    from calm_jax._util.results import Result
    from calm_jax.bench.api import run_benchmark
    from calm_jax.bench.doctor import DeviceCheck, check_device
    from calm_jax.cache import CacheFormat, PagedCache
    from calm_jax.compress.allocate_api import allocate_bits
    from calm_jax.compress.attention_error import attention_error
    from calm_jax.compress.model import compress_model
    from calm_jax.core.types import Posterior
    from calm_jax.data.prepare import prepare
    from calm_jax.decode import (
        Generation,
        Output,
        Sample,
        sample_batch,
        sample_by_token,
        sample_exact,
    )
    from calm_jax.decode.generate import generate
    from calm_jax.errors import InputError
    from calm_jax.eval.api import evaluate
    from calm_jax.eval.brier import brier, brier_lm
    from calm_jax.eval.scores import BrierScores, PerplexityScores, ReconstructionScores
    from calm_jax.heads import (
        DiffusionHead,
        DiffusionHeadConfig,
        EnergyHead,
        EnergyHeadConfig,
        FlowHead,
        FlowHeadConfig,
        Head,
        HeadConfig,
        LogitHeadConfig,
        TokenHeadConfig,
    )
    from calm_jax.io.export import export
    from calm_jax.io.load import Loaded, load
    from calm_jax.io.save import save
    from calm_jax.kernels.energy_loss import energy_loss
    from calm_jax.kernels.paged_attention import paged_attention
    from calm_jax.layers.attention import Attention
    from calm_jax.layers.backbone import Backbone, BaseBackbone
    from calm_jax.layers.config import BackboneConfig
    from calm_jax.layers.shape import RopeScaling, Yarn
    from calm_jax.models import (
        Autoencoder,
        AutoencoderConfig,
        BaseAutoencoder,
        BlockTransformer,
        BlockTransformerConfig,
        Calm,
        CalmConfig,
        LanguageModel,
        Transformer,
        TransformerConfig,
    )
    from calm_jax.quickstart import run_quickstart
    from calm_jax.sample.api import draw_bank
    from calm_jax.score import score_banks
    from calm_jax.study.api import run_study
    from calm_jax.sweep.api import compare_learning, run_sweep
    from calm_jax.text.tokenizer import Tokenizer
    from calm_jax.train.api import train_model
    from calm_jax.train.config import TrainConfig, preset
    from calm_jax.train.own_loop import TrainingBatch, batches, init_model, training_loss
    from calm_jax.train.plan_api import plan_run

__version__ = "0.3.0"

_MODULES = {
    "errors": ["InputError"],
    "_util.results": ["Result"],
    "text.tokenizer": ["Tokenizer"],
    "core.types": ["Posterior"],
    "kernels.energy_loss": ["energy_loss"],
    "kernels.paged_attention": ["paged_attention"],
    "cache": ["CacheFormat", "PagedCache"],
    "compress.attention_error": ["attention_error"],
    "layers.config": ["BackboneConfig"],
    "layers.shape": ["RopeScaling", "Yarn"],
    "layers.attention": ["Attention"],
    "layers.backbone": ["Backbone", "BaseBackbone"],
    "heads": [
        "DiffusionHead",
        "DiffusionHeadConfig",
        "EnergyHead",
        "EnergyHeadConfig",
        "FlowHead",
        "FlowHeadConfig",
        "Head",
        "HeadConfig",
        "LogitHeadConfig",
        "TokenHeadConfig",
    ],
    "models": [
        "Autoencoder",
        "AutoencoderConfig",
        "BaseAutoencoder",
        "BlockTransformer",
        "BlockTransformerConfig",
        "Calm",
        "CalmConfig",
        "LanguageModel",
        "Transformer",
        "TransformerConfig",
    ],
    "decode": [
        "Generation",
        "Output",
        "Sample",
        "generate",
        "sample_batch",
        "sample_by_token",
        "sample_exact",
    ],
    "eval.brier": ["brier", "brier_lm"],
    "eval.api": ["evaluate"],
    "eval.scores": ["BrierScores", "PerplexityScores", "ReconstructionScores"],
    "io.load": ["Loaded", "load"],
    "io.save": ["save"],
    "io.export": ["export"],
    "data.prepare": ["prepare"],
    "train.config": ["TrainConfig", "preset"],
    "train.api": ["train_model"],
    "train.own_loop": ["TrainingBatch", "batches", "init_model", "training_loss"],
    "train.plan_api": ["plan_run"],
    "compress.model": ["compress_model"],
    "compress.allocate_api": ["allocate_bits"],
    "sample.api": ["draw_bank"],
    "score": ["score_banks"],
    "study.api": ["run_study"],
    "sweep.api": ["compare_learning", "run_sweep"],
    "quickstart": ["run_quickstart"],
    "bench.api": ["run_benchmark"],
    "bench.doctor": ["DeviceCheck", "check_device"],
}

__all__ = [
    "Attention",
    "Autoencoder",
    "AutoencoderConfig",
    "Backbone",
    "BackboneConfig",
    "BaseAutoencoder",
    "BaseBackbone",
    "BlockTransformer",
    "BlockTransformerConfig",
    "BrierScores",
    "CacheFormat",
    "Calm",
    "CalmConfig",
    "DeviceCheck",
    "DiffusionHead",
    "DiffusionHeadConfig",
    "EnergyHead",
    "EnergyHeadConfig",
    "FlowHead",
    "FlowHeadConfig",
    "Generation",
    "Head",
    "HeadConfig",
    "InputError",
    "LanguageModel",
    "Loaded",
    "LogitHeadConfig",
    "Output",
    "PagedCache",
    "PerplexityScores",
    "Posterior",
    "ReconstructionScores",
    "Result",
    "RopeScaling",
    "Sample",
    "TokenHeadConfig",
    "Tokenizer",
    "TrainConfig",
    "TrainingBatch",
    "Transformer",
    "TransformerConfig",
    "Yarn",
    "allocate_bits",
    "attention_error",
    "batches",
    "brier",
    "brier_lm",
    "check_device",
    "compare_learning",
    "compress_model",
    "draw_bank",
    "energy_loss",
    "evaluate",
    "export",
    "generate",
    "init_model",
    "load",
    "paged_attention",
    "plan_run",
    "prepare",
    "preset",
    "run_benchmark",
    "run_quickstart",
    "run_study",
    "run_sweep",
    "sample_batch",
    "sample_by_token",
    "sample_exact",
    "save",
    "score_banks",
    "train_model",
    "training_loss",
]


def __getattr__(name: str) -> Any:
    if name in ("answers", "errors", "harness"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "answers", "errors"]
