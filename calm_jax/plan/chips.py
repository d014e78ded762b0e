"""What accelerators offer, by their makers' figures."""

import os
import re
from typing import NamedTuple

from calm_jax.core.mesh import generation_by_name
from calm_jax.errors import InputError

GIB = 2**30
SETTING = "CALM_CHIP"  # the figures of a chip that the table lacks, such as 362,48


class Chip(NamedTuple):
    device_kind: str  # a pattern for what JAX calls it
    flops: float  # dense, a second, in the dtype that it computes in by default
    memory: int
    cores_in_name: int = 1  # v4-8 is 8 cores on 4 chips
    bandwidth: float = 0  # of its memory, in bytes a second

    @property
    def generation(self) -> int:
        """NVIDIA's major compute capability, or 0."""
        return generation_by_name(self.device_kind)

    @property
    def dtype(self) -> str:
        return "float32" if 0 < self.generation < 8 else "bfloat16"

    @classmethod
    def parse(cls, figures: str) -> "Chip":
        """From its TFLOP/s and its GiB, as in "362,48"."""
        number = r"\s*(\d{1,6}(?:\.\d+)?)\s*"
        match = re.fullmatch(f"{number},{number}(?:gi?b)?", figures.lower())
        if not match or not float(match[1]) * float(match[2]):
            raise InputError(f"Cannot read the chip {figures!r}. Write TFLOP/s,GiB as in 362,48.")
        return cls("", float(match[1]) * 1e12, round(float(match[2]) * GIB))


CHIPS = {
    "v4": Chip("TPU v4$", 275e12, 32 * GIB, cores_in_name=2),
    "v5e": Chip("TPU v5( lite|e)", 197e12, 16 * GIB),
    "v5p": Chip("TPU v5p?$", 459e12, 95 * GIB, cores_in_name=2),
    "v6e": Chip("TPU v6", 918e12, 32 * GIB),
    "tpu7x": Chip("TPU ?7x", 2307e12 / 2, 96 * GIB),  # half a chip, which is one device to JAX
    "t4": Chip("Tesla T4", 8.1e12, 15 * GIB, bandwidth=320e9),
    "v100": Chip("Tesla V100", 15.7e12, 16 * GIB, bandwidth=900e9),
    "l4": Chip("NVIDIA L4$", 121e12, 22 * GIB, bandwidth=300e9),
    "a100-40gb": Chip("NVIDIA A100.*40GB", 312e12, 40 * GIB, bandwidth=1555e9),
    "a100": Chip("NVIDIA A100", 312e12, 80 * GIB, bandwidth=2039e9),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989e12, 80 * GIB, bandwidth=3350e9),
    "h200": Chip("NVIDIA H200$", 989e12, 140 * GIB, bandwidth=4800e9),
    "b200": Chip("NVIDIA B200", 2250e12, 179 * GIB, bandwidth=8000e9),
}


class Topology(NamedTuple):
    name: str  # a key of CHIPS, or "chip"
    chip: Chip
    chips_per_slice: int
    slices: int

    @classmethod
    def parse(cls, text: str, figures: str | None = None) -> "Topology":
        """From "v5e-256", "h100-8", "2xv5e-256" for two slices, or "chip-4" with its `figures`."""
        plain = text.strip().lower().replace("v5litepod", "v5e")
        figures = figures or os.environ.get(SETTING)
        chips = CHIPS | ({"chip": Chip.parse(figures)} if figures else {})
        match = re.fullmatch(r"(?:([1-9]\d{0,2})x)?([\w-]+)-([1-9]\d{0,4})", plain)
        if not match or match[2] not in chips or int(match[3]) % chips[match[2]].cores_in_name:
            raise InputError(
                f"Cannot read the topology {text!r}. Write it as v5e-256, 2xv6e-64 (two slices) "
                f"or h100-8; the chips are {', '.join(CHIPS)}. For any other, write chip-8 and "
                "give `chip` its figures."
            )
        chip = chips[match[2]]
        return cls(match[2], chip, int(match[3]) // chip.cores_in_name, int(match[1] or 1))

    @property
    def chips(self) -> int:
        return self.chips_per_slice * self.slices

    @property
    def is_tpu(self) -> bool:
        return self.chip.device_kind.startswith("TPU")


def chip_of(device_kind: str) -> Chip | None:
    return next((chip for chip in CHIPS.values() if re.match(chip.device_kind, device_kind)), None)


def peak_flops(device_kind: str) -> float | None:
    chip = Chip.parse(os.environ[SETTING]) if os.environ.get(SETTING) else chip_of(device_kind)
    return chip.flops if chip else None


def peak_bandwidth(device_kind: str) -> float | None:
    chip = chip_of(device_kind)
    return chip.bandwidth if chip and chip.bandwidth else None
