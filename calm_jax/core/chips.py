"""What accelerators offer, by their makers' figures."""

import re
from typing import NamedTuple

from calm_jax.errors import InputError

GIB = 2**30


class Chip(NamedTuple):
    device_kind: str  # a pattern for what JAX calls it
    flops: float  # dense bfloat16, a second
    memory: int
    per_host: int
    cores_in_name: int = 1  # v4-8 is 8 cores on 4 chips


CHIPS = {
    "v4": Chip("TPU v4$", 275e12, 32 * GIB, 4, cores_in_name=2),
    "v5e": Chip("TPU v5( lite|e)", 197e12, 16 * GIB, 4),
    "v5p": Chip("TPU v5p?$", 459e12, 95 * GIB, 4, cores_in_name=2),
    "v6e": Chip("TPU v6", 918e12, 32 * GIB, 4),
    "a100": Chip("NVIDIA A100", 312e12, 80 * GIB, 8),
    "h100": Chip("NVIDIA H100 80GB HBM3", 989e12, 80 * GIB, 8),
    "h200": Chip("NVIDIA H200$", 989e12, 140 * GIB, 8),
}


class Topology(NamedTuple):
    name: str  # a key of CHIPS
    chips_per_slice: int
    slices: int

    @classmethod
    def parse(cls, text: str) -> "Topology":
        """From "v5e-256", "h100-8", or "2xv5e-256" for two slices."""
        plain = text.strip().lower().replace("v5litepod", "v5e")
        match = re.fullmatch(r"(?:([1-9]\d{0,2})x)?(\w+)-([1-9]\d{0,4})", plain)
        if not match or match[2] not in CHIPS or int(match[3]) % CHIPS[match[2]].cores_in_name:
            raise InputError(
                f"Cannot read the topology {text!r}. Write it as v5e-256, 2xv6e-64 (two slices) "
                f"or h100-8; the chips are {', '.join(CHIPS)}."
            )
        return cls(match[2], int(match[3]) // CHIPS[match[2]].cores_in_name, int(match[1] or 1))

    @property
    def chip(self) -> Chip:
        return CHIPS[self.name]

    @property
    def chips(self) -> int:
        return self.chips_per_slice * self.slices

    @property
    def is_tpu(self) -> bool:
        return self.chip.device_kind.startswith("TPU")


def peak_flops(device_kind: str) -> float | None:
    return next((c.flops for c in CHIPS.values() if re.match(c.device_kind, device_kind)), None)
