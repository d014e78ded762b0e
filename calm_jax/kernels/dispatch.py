"""Chooses each operation's implementation. One that is asked for by name runs or fails."""

import dataclasses
from typing import Generic, TypeVar, Unpack

import jax
import jax.numpy as jnp

from calm_jax.core.mesh import cuda_generation, is_attached, target_device
from calm_jax.errors import InputError
from calm_jax.kernels import trust
from calm_jax.kernels.native import library
from calm_jax.kernels.trials import Facts, Trial

GPU_HEAD_SIZES = range(16, 257, 16)  # whole steps of the tensor cores, in one warp's registers


Name = TypeVar("Name", bound=str)


def candidate(operation: str, device: jax.Device | None = None, **facts: Unpack[Facts]) -> str:
    """The best implementation that is written for `device`, by default the one in use."""
    device = device or target_device()
    dtype = jnp.dtype(facts.get("dtype", jnp.bfloat16))
    head_size = facts.get("head_size", 64)
    generation = cuda_generation(device)
    if operation == "decoding_loop":
        return "graph" if generation else "xla"
    if operation == "attention":
        if device.platform == "tpu":
            return "splash" if facts.get("length", 128) % 128 == 0 else "xla"
        fits = head_size % 8 == 0 and head_size <= (256 if generation >= 9 else 128)
        return "cudnn" if generation >= 8 and fits and dtype == jnp.bfloat16 else "xla"
    if device.platform == "tpu":
        return "xla" if operation == "packed_matmul" and dtype == jnp.float16 else "tpu"
    if operation == "energy_loss":
        return "gpu" if generation >= 9 else "xla"
    if library.runs_on(device):
        return "cpu"
    fits = dtype == jnp.bfloat16 and head_size in GPU_HEAD_SIZES
    return "gpu" if generation >= _oldest_generation() and fits else "xla"


def _oldest_generation() -> int:
    """An older Mosaic GPU emits Hopper's instructions for Ampere, and LLVM ends the process."""
    return 8 if jax.__version_info__ >= (0, 11, 2) else 9


@dataclasses.dataclass(frozen=True)
class Operation(Generic[Name]):
    name: str
    implementations: tuple[Name, ...]
    trial: Trial

    def best(self, device: jax.Device | None = None, **facts: Unpack[Facts]) -> Name:
        """Of those that are written for `device`, whether or not it would pass its trial."""
        return self._named(candidate(self.name, device, **facts))

    def available(self, **facts: Unpack[Facts]) -> list[Name]:
        """Those that run here, the best last."""
        plain = [name for name in self.implementations if name in ("reference", "xla")]
        return list(dict.fromkeys([*plain, self.best(**facts)]))

    def choose(self, asked: str | None = None, **facts: Unpack[Facts]) -> Name:
        """An accelerator's kernel is used only once it has passed its trial with these `facts`."""
        if asked:
            return self._named(asked)
        best = self.best(**facts)
        if best in ("xla", "cpu") or not is_attached(target_device()):
            return best
        facts.pop("length", None)  # one trial stands for every length
        return best if trust.passes(self.name, self.trial, best, **facts) else self._named("xla")

    def check(self, **facts: Unpack[Facts]) -> trust.Check:
        """Tries the best implementation now."""
        return trust.check(self.name, self.trial, self.best(**facts), facts)

    def _named(self, name: str) -> Name:
        for known in self.implementations:
            if known == name:
                return known
        listed = ", ".join(self.implementations)
        raise InputError(f"There is no implementation {name!r}. Choose from {listed}.")
