import shlex
import sysconfig
from types import SimpleNamespace

import pytest
from helpers import python

import calm_jax
from calm_jax.kernels.energy_loss import ENERGY_LOSS


def test_help_and_import_load_no_jax():
    script = """
import sys, calm_jax, calm_jax.cli
calm_jax.cli.app(["--help"], standalone_mode=False)
print(*sys.modules)
"""
    words = python("-c", script).split()
    assert "quickstart" in words
    assert not {"jax", "numpy"} & set(words)


def test_public_names():
    assert {"Calm", "generate", "train_model"} <= set(calm_jax.__all__)
    assert all(getattr(calm_jax, name).__doc__ for name in calm_jax.__all__)
    with pytest.raises(AttributeError):
        _ = calm_jax.nothing


def test_doctor_names_the_kernel(calm):
    result = calm("doctor")
    assert result["kernels"]["energy_loss"] == ENERGY_LOSS.best()
    assert result["ok"]


def test_bench_compares_every_form(calm):
    result = calm("bench", "energy-loss", "--positions", 16, "--targets", 5, "--repeats", 1)
    assert {"reference, noise per position", "xla, shared noise"} <= result["forms"].keys()
    assert all(form["gradient_error"] < 1e-4 for form in result["forms"].values())


@pytest.mark.trains
def test_quickstart_and_the_command_that_it_suggests(calm, tmp_path, monkeypatch):
    part = f"{sysconfig.get_path('stdlib')}/asyncio"  # enough files to hold one out
    monkeypatch.setattr("calm_jax.quickstart.sysconfig", SimpleNamespace(get_path=lambda _: part))
    arguments = "quickstart", "--out", tmp_path / "my demo", "--steps", 4, "--baselines"
    status, out, err = calm.run(*arguments)
    assert status == 0, err
    assert (tmp_path / "my demo" / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert all(word in out for word in ("Reconstruction accuracy", "Brier-4", "BrierLM", "sample"))
    suggested = shlex.split(out.partition("Next:\n")[2].splitlines()[0])
    assert calm(*suggested[1:])["outputs"]
