import contextlib
import gc
import io
import json
import os
import shutil
import signal
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

# Nothing may look for a cloud, even where libtpu is installed.
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("HF_HUB_OFFLINE", "0" if os.environ.get("CALM_TEST_HUB") else "1")
# Each core has a worker, and the idle threads of BLAS and OpenMP would spin on another's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Compiling takes most of the tests' time. These settings ease off the making of machine code, and
# XLA's own passes all run, so programs have the fusions and the memory that they have for users.
# The compiler is left alone with an accelerator's plug-in, or with XLA_FLAGS set, even to nothing.
if not (find_spec("libtpu") or find_spec("jax_plugins") or "XLA_FLAGS" in os.environ):
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # but see `helpers.optimized`
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=1 "
        "--xla_cpu_parallel_codegen_split_count=1"
    )

import jax
import numpy as np
from helpers import ROOT, SMALL_AUTOENCODER, SMALL_CALM, optimized, write_jsonl

from calm_jax._store.storage import held
from calm_jax.cli import main


class Command:
    """Runs `calm` in this process, so that JAX is imported once."""

    def run(self, *arguments):
        out, err, status = io.StringIO(), io.StringIO(), 0
        with (
            mock.patch.object(sys, "argv", ["calm", *map(str, arguments)]),
            contextlib.redirect_stdout(out),
            contextlib.redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as stop:
                status = stop.code
        return status, out.getvalue(), err.getvalue()

    def __call__(self, *arguments):
        status, out, err = self.run(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    def refused(self, *arguments):
        status, out, err = self.run(*arguments)
        assert (status, out) == (2, ""), err
        return err


def pytest_configure(config):
    """Compiled programs are kept from run to run, apart from the user's own."""
    if not hasattr(config, "workerinput"):
        # A shell's background job ignores Ctrl-C, and a test's server would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name
        search_path = [str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)  # a test's child finds the helpers
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        os.environ.setdefault("MPLCONFIGDIR", str(config.cache.mkdir("matplotlib")))
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.cache.mkdir("xla"))
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers finish together."""
    for item in items:
        if {"autoencoder_run", "run", "runs"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("trains")
    longest = "test_train.py", "test_hosts.py", "test_energy_loss.py", "test_sharding.py"
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all imported modules."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def calm():
    return Command()


@pytest.fixture(scope="session")
def workshop(tmp_path_factory) -> Path:
    """All workers share it. The first to need something makes it, and the others find it done."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "workshop"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def data(calm, workshop):
    """Documents that count upwards in words, so that all but their start is predictable."""
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    starts = np.random.default_rng(0).integers(10, size=400)
    texts = ["".join(f" {words[i % 10]}" for i in range(start, 40)) for start in starts]
    out = workshop / "data"
    with held(workshop / "data.lock"):
        if not out.exists():
            source = write_jsonl(workshop / "counting.jsonl", texts)
            calm("prepare", source, "--out", out, "--vocab-size", 300)
    return out


@pytest.fixture(scope="session")
def autoencoder_run(calm, data, workshop):
    out = workshop / "autoencoder"
    length = "--steps", 800, "decay_until=800"
    with held(workshop / "autoencoder.lock"), optimized():
        if not out.exists():
            calm("train", *SMALL_AUTOENCODER, "--data", data, "--out", out, *length)
    return out


@pytest.fixture(scope="session")
def calm_run(calm, data, autoencoder_run, workshop, tmp_path_factory):
    """A copy for each worker, since some tests resume it."""
    out = workshop / "calm"
    folders = "--data", data, "--autoencoder", autoencoder_run, "--out", out
    with held(workshop / "calm.lock"), optimized():
        if not out.exists():
            # It learns to count long before it learns where a document ends.
            calm("train", *SMALL_CALM, *folders, "--steps", 2400, "decay_until=2400")
    return shutil.copytree(out, tmp_path_factory.mktemp("run") / "calm")


@pytest.fixture(scope="module")
def no_wait_for_the_disk():
    """For studies, which write ten thousand small files."""
    with mock.patch("os.fsync", os.fstat):
        yield
