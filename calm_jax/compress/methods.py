"""The one table of compression methods."""

from collections.abc import Callable
from typing import NamedTuple

from calm_jax.compress.awq import awq
from calm_jax.compress.gptq import gptq
from calm_jax.weights import LowBit


class Method(NamedTuple):
    keeps_every_bit: bool = False
    calibrated: Callable[..., LowBit] | None = None  # quantizes, given the inputs' moments


METHODS = {
    "lossless": Method(keeps_every_bit=True),
    "dfloat11": Method(keeps_every_bit=True),
    "rtn": Method(),
    "gptq": Method(calibrated=gptq),
    "awq": Method(calibrated=awq),
}
