"""The shape of a backbone."""

import dataclasses
import math

from calm_jax._util.config import Config, Count, Positive
from calm_jax.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling(Config):
    """Llama 3's stretch of the rotary embedding. The defaults are Llama 3.1's.

    Channels that turn under `low_turns` times in `original_positions` slow down by `factor`, those
    over `high_turns` keep their speed, and those in between blend the two.
    """

    factor: Positive = 8.0
    low_turns: Positive = 1.0
    high_turns: Positive = 4.0
    original_positions: Count = 8192


@dataclasses.dataclass(frozen=True, kw_only=True)
class Yarn(Config):
    """YaRN's stretch of the rotary embedding. The defaults are those that Qwen suggests.

    It slows channels down as `RopeScaling` does, but blends by their number, and it also multiplies
    the queries and the keys by `attention_factor`.
    """

    factor: Positive = 4.0
    low_turns: Positive = 1.0
    high_turns: Positive = 32.0
    original_positions: Count = 32_768
    attention_factor: Positive | None = None  # 1 + 0.1 ln(factor)
    whole_channels: bool = True  # the blend starts and ends at whole channels

    @staticmethod
    def sharpening(factor: float, weight: float = 1.0) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackboneShape(Config):
    """All that the layers read of a `BackboneConfig`."""

    layers: Count = 16
    width: Count = 1024
    feed_forward: Count = 2752
    heads: Count = 16
    kv_heads: Count | None = None  # as many as `heads`
    head_size: Count | None = None  # width / heads
    max_positions: Count = 2048
    rope_theta: Positive = 10_000.0
    rope_scaling: RopeScaling | None = None
    yarn: Yarn | None = None
    qkv_bias: bool = False  # as in Qwen2
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # as in Qwen3
    norm_eps: Positive = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head_size is None and self.width % (2 * self.heads):
            raise InputError(
                f"width ({self.width}) must split into heads ({self.heads}) of an even size."
            )
        if self.channels % 2:
            raise InputError(f"head_size ({self.head_size}) must be even.")
        if self.heads % self.num_kv_heads:
            raise InputError(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads}).")

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def channels(self) -> int:
        """Of one head."""
        return self.head_size or self.width // self.heads
