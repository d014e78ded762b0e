"""Runs untried GPU code in a process of its own first.

After a bad address, CUDA refuses all further work in a process. A compiler may abort, and a kernel
may never end. No `except` would save the job from any of these.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable

import jax
import jax.numpy as jnp

_PATIENCE = 300  # seconds
_BEGAN, _SURVIVED = b"<began>", b"<survived>"


def harm_of(job: Callable[[], object]) -> str | None:
    """What `job` does to a process, if it is worse than raising an exception.

    There is no finding where a second process cannot use the device.
    """
    device = jax.local_devices()[0]
    settings = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # this process holds most of the memory
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, device.platform, str(device.local_hardware_id)],
            input=pickle.dumps(job),
            env=os.environ | settings,
            capture_output=True,
            timeout=_PATIENCE,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        said, harm = late.stdout or b"", f"does not end in {_PATIENCE} seconds"
    else:
        last_words = " ".join(child.stderr.decode(errors="replace").split())[-120:]
        said, harm = child.stdout, f"crashes (status {child.returncode}: {last_words})"
    return harm if _BEGAN in said and _SURVIVED not in said else None


def _say_if_device_works(platform: str, word: bytes) -> None:
    with jax.default_device(jax.devices(platform)[0]):
        jnp.arange(8).sum().block_until_ready()
    os.write(sys.stdout.fileno(), word)


def _rehearse(platform: str, card: str) -> None:
    jax.config.update("jax_cuda_visible_devices", card)
    job = pickle.load(sys.stdin.buffer)
    _say_if_device_works(platform, _BEGAN)
    with contextlib.suppress(Exception):  # the trial itself will meet it, and report it
        job()
    _say_if_device_works(platform, _SURVIVED)


if __name__ == "__main__":
    _rehearse(*sys.argv[1:])
