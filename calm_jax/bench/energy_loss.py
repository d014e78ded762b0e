"""The energy loss and its gradient, with the drawing of its noise, in every form."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from calm_jax._util.results import Result, result
from calm_jax.kernels.energy_loss import ENERGY_LOSS, Implementation, energy_loss
from calm_jax.kernels.timing import CompiledTimes, compare
from calm_jax.settings.base import called_with
from calm_jax.settings.bench import EnergyLossBench

PLAIN = "reference, noise per position"


@result
class EnergyLossForm(CompiledTimes):
    speedup: float
    gradient_error: float  # relative to the reference, on the same noise


@result
class EnergyLossTimings(Result):
    device: str
    shape: dict[str, int]
    repeats: int
    forms: dict[str, EnergyLossForm]
    used_in_training: str
    speedup: float


@called_with(EnergyLossBench)
def bench_energy_loss(settings: EnergyLossBench) -> EnergyLossTimings:
    """The plain form is the paper's: the reference, with noise drawn for each position."""
    samples, targets = settings.samples, settings.targets
    keys = jax.random.split(jax.random.key(settings.seed), 4)
    mean = jax.random.normal(keys[0], (settings.positions, settings.latent_size))
    log_std = jnp.log(0.3) + 0.1 * jax.random.normal(keys[1], mean.shape)
    points = mean + jax.random.normal(keys[2], (samples, *mean.shape))
    arguments = points, mean, log_std, keys[3]

    def run(implementation: Implementation, shared: bool, *arguments: Array) -> tuple[Array, Array]:
        points, mean, log_std, key = arguments
        noise = jax.random.normal(key, (targets, *mean.shape[shared:]))
        return jax.value_and_grad(
            lambda x: energy_loss(x, mean, log_std, noise, implementation=implementation).mean()
        )(points)

    kinds = {"noise per position": False, "shared noise": True}
    programs = {
        f"{implementation}, {kind}": functools.partial(run, implementation, shared)
        for implementation in ENERGY_LOSS.available()
        for kind, shared in kinds.items()
    }
    timed = compare(programs, arguments, settings.repeats)
    forms = {}
    for name, times in timed.items():
        on_same_noise = programs["reference," + name.partition(",")[2]]
        ours, exact = (jax.jit(f)(*arguments)[1] for f in (programs[name], on_same_noise))
        error = float(jnp.linalg.norm(ours - exact) / jnp.linalg.norm(exact))
        speedup = timed[PLAIN].seconds / times.seconds
        forms[name] = EnergyLossForm(**times, speedup=speedup, gradient_error=error)
    used = f"{ENERGY_LOSS.best()}, shared noise"
    return EnergyLossTimings(
        device=jax.devices()[0].device_kind,
        shape={"positions": len(mean), "N": samples, "M": targets, "l": settings.latent_size},
        repeats=settings.repeats,
        forms=forms,
        used_in_training=used,
        speedup=forms[used].speedup,
    )
