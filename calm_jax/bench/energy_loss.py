"""The energy loss and its gradient, with the drawing of its noise, in every form."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from calm_jax.bench.timing import compare
from calm_jax.kernels.energy_loss import (
    Implementation,
    available_implementations,
    best_implementation,
    energy_loss,
)

PLAIN = "reference, noise per position"


def bench_energy_loss(
    *, positions: int, samples: int, targets: int, latent_size: int, repeats: int, seed: int
) -> dict[str, Any]:
    """The plain form is the paper's: the reference, with noise drawn for each position."""
    keys = jax.random.split(jax.random.key(seed), 4)
    mean = jax.random.normal(keys[0], (positions, latent_size))
    log_std = jnp.log(0.3) + 0.1 * jax.random.normal(keys[1], mean.shape)
    points = mean + jax.random.normal(keys[2], (samples, *mean.shape))
    arguments = points, mean, log_std, keys[3]

    def run(implementation: Implementation, shared: bool, *arguments: Any) -> Any:
        points, mean, log_std, key = arguments
        noise = jax.random.normal(key, (targets, *mean.shape[shared:]))
        return jax.value_and_grad(
            lambda x: energy_loss(x, mean, log_std, noise, implementation=implementation).mean()
        )(points)

    kinds = {"noise per position": False, "shared noise": True}
    programs = {
        f"{implementation}, {kind}": functools.partial(run, implementation, shared)
        for implementation in available_implementations()
        for kind, shared in kinds.items()
    }
    forms = compare(programs, arguments, repeats)
    for name, form in forms.items():
        form["speedup"] = forms[PLAIN]["seconds"] / form["seconds"]
        on_same_noise = programs["reference," + name.partition(",")[2]]
        ours, exact = (jax.jit(f)(*arguments)[1] for f in (programs[name], on_same_noise))
        form["gradient_error"] = float(jnp.linalg.norm(ours - exact) / jnp.linalg.norm(exact))
    used = f"{best_implementation()}, shared noise"
    return {
        "device": jax.devices()[0].device_kind,
        "shape": {"positions": positions, "N": samples, "M": targets, "l": latent_size},
        "repeats": repeats,
        "forms": forms,
        "used_in_training": used,
        "speedup": forms[used]["speedup"],
    }
