"""Compiles the CPU kernels. The package's build runs this file alone, so it imports none of it."""

import hashlib
import importlib.util
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent

# A library for each, slowest first. A processor never loads one that it cannot run.
VARIANTS = {
    "portable": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx2", "-mfma", "-mavx512f", "-mavx512bw", "-mavx512vnni"],
}

_FLAGS = [
    *["-std=c++17", "-O3", "-ffp-contract=fast", "-fPIC", "-pthread", "-fvisibility=hidden"],
    "-Wno-psabi",  # no vector crosses a library's edge
]


def variants_here() -> list[str]:
    return list(VARIANTS) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]


def library_name(variant: str) -> str:
    """It names the sources too, so that a checkout never loads a library from older ones."""
    sources = sorted([*FOLDER.parent.glob("*/*.cc"), *FOLDER.parent.glob("*/*.h")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return f"{variant}-{digest.hexdigest()[:12]}.so"


def build(out: Path, variants: Sequence[str], flags: Sequence[str] = ()) -> list[Path]:
    """Writes a library for each variant. A failure is an `OSError` or a `CalledProcessError`."""
    jaxlib = importlib.util.find_spec("jaxlib")
    if not (jaxlib and jaxlib.origin):
        raise FileNotFoundError("jaxlib, whose headers the kernels need, is not installed")
    headers = ["-isystem", Path(jaxlib.origin).parent / "include"]
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_FLAGS, *flags]

    def run(*arguments: object) -> None:
        subprocess.run([*compiler, *map(str, arguments)], check=True)

    with tempfile.TemporaryDirectory(dir=out) as scratch, ThreadPoolExecutor() as pool:

        def compile_(source: Path, variant: str) -> Path:
            target = Path(scratch, f"{variant}-{source.parent.name}-{source.stem}.o")
            run(*VARIANTS[variant], *headers, "-c", source, "-o", target)
            return target

        shared = [pool.submit(compile_, source, "portable") for source in FOLDER.glob("*.cc")]
        kernels = sorted(FOLDER.parent.glob("*/cpu.cc"))
        own = {v: [pool.submit(compile_, source, v) for source in kernels] for v in variants}
        libraries = []
        for variant, jobs in own.items():
            linked = Path(scratch, library_name(variant))
            run("-shared", *(job.result() for job in shared + jobs), "-o", linked)
            libraries.append(linked.replace(out / linked.name))
    return libraries
