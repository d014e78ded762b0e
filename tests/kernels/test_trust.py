"""A kernel that is wrong, slow or uncompilable gives way. A stand-in plays a GPU's energy loss."""

import functools
import os
import sys
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import losses, random_calm, reference

import calm_jax
from calm_jax.decode import batch
from calm_jax.kernels import dispatch, graphs, rehearsal, trials, trust
from calm_jax.kernels.energy_loss import xla


def uncompilable(*arrays, **options):
    raise NotImplementedError("no lowering")


def abort(*_):
    os._exit(134)


def wrong(*arrays, **options):
    """Only in one gradient."""
    result = xla.energy_loss(*arrays, **options)
    return (
        result._replace(**{result._fields[2]: 0.9 * result[2]}) if options["gradients"] else result
    )


def slow(*arrays, **options):
    def wait(x):
        time.sleep(0.2)
        return x

    result = xla.energy_loss(*arrays, **options)
    return result._replace(loss=jax.pure_callback(wait, result.loss, result.loss))


@pytest.fixture
def install(monkeypatch, tmp_path):
    def candidate(operation, *arguments, real=dispatch.candidate, **facts):
        return "gpu" if operation == "energy_loss" else real(operation, *arguments, **facts)

    def install(kernel):
        module = types.SimpleNamespace(energy_loss=kernel)
        monkeypatch.setitem(sys.modules, "calm_jax.kernels.energy_loss.gpu", module)

    monkeypatch.setattr(dispatch, "candidate", candidate)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trust.passes.cache_clear()
    yield install
    trust.passes.cache_clear()


def loss(**options):
    arrays = jnp.arange(48.0).reshape(3, 2, 8), jnp.ones((2, 8)), jnp.zeros((2, 8)), jnp.eye(8)
    return jax.jit(lambda *x: calm_jax.energy_loss(*x, **options))(*arrays)


@pytest.fixture(scope="module")
def on_xla(calm, data, tmp_path_factory):
    """A command that trains CALM for a step, and its losses with the XLA form."""
    folder = tmp_path_factory.mktemp("trust")
    sizes = "width=16", "feed_forward=16", "latent_size=8", "window=16", "steps=1", "--data", data
    calm("train", "tiny-paper-autoencoder", *sizes, "--out", folder / "a")
    changes = "layers=1", "blocks=1", "min_reconstruction=0"
    command = "train", "tiny-paper-calm", *changes, *sizes, "--autoencoder", folder / "a"
    calm(*command, "kernel=xla", "--out", folder / "xla")
    return command, losses(folder / "xla")


@pytest.mark.parametrize(
    ("kernel", "notice"),
    [(wrong, "is off its reference by 0.1"), (slow, "runs at 0."), (uncompilable, "does not run")],
)
@pytest.mark.trains
def test_the_job_finishes_on_the_xla_form(calm, on_xla, install, tmp_path, kernel, notice):
    command, expected = on_xla
    install(kernel)
    status, _, error = calm.run(*command, "--out", tmp_path / "run")
    assert status == 0 and notice in error and "XLA form is used" in error
    assert losses(tmp_path / "run") == expected


def test_a_sound_kernel_is_used_and_tried_only_once(install, monkeypatch):
    calls = []
    install(lambda *x, **options: calls.append(x[0].shape) or xla.energy_loss(*x, **options))
    monkeypatch.setattr(trials, "_seconds", lambda *_: 1.0)
    np.testing.assert_allclose(loss(), loss(implementation="reference"), rtol=1e-4)
    assert len(set(calls)) == 2
    calls.clear()
    trust.passes.cache_clear()  # as in a new process
    loss()
    assert calls == [(3, 2, 8)]


def test_a_kernel_that_ends_its_process_gives_way(install, monkeypatch, capsys):
    monkeypatch.setattr(trust, "_is_rehearsed", lambda _: True)
    monkeypatch.setattr(trust, "measure", abort)
    np.testing.assert_array_equal(loss(), loss(implementation="xla"))
    assert "crashes (status 134" in " ".join(capsys.readouterr().err.split())


def test_an_exception_in_a_rehearsal_is_left_to_the_trial():
    assert rehearsal.harm_of(functools.partial(int, "no number")) is None


def test_a_process_that_gets_no_device_blames_no_kernel(monkeypatch):
    jax.devices()
    monkeypatch.setenv("JAX_PLATFORMS", "none")
    assert rehearsal.harm_of(functools.partial(os._exit, 134)) is None


def test_a_kernel_that_is_named_runs_or_fails(install):
    install(uncompilable)
    with pytest.raises(NotImplementedError):
        loss(implementation="gpu")


def test_doctor_reports_the_fault(calm, install):
    install(wrong)
    result = calm("doctor")
    assert not result["ok"] and result["kernels"]["energy_loss"] == "xla"
    assert [check["name"] for check in result["checks"] if check["fault"]] == ["energy_loss"]


@pytest.fixture
def graph(monkeypatch, tmp_path):
    """A CPU takes the options of a CUDA graph, and does nothing with them."""

    def candidate(operation, *arguments, real=dispatch.candidate, **facts):
        return "graph" if operation == "decoding_loop" else real(operation, *arguments, **facts)

    monkeypatch.setattr(dispatch, "candidate", candidate)
    monkeypatch.setattr(trials, "_seconds", lambda *_: 1.0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    trust.passes.cache_clear()
    yield
    trust.passes.cache_clear()


def generated():
    tokenizer = calm_jax.Tokenizer.open(reference("energy-k2-gqa") / "calm")
    result = calm_jax.generate(random_calm(vocab_size=96), tokenizer, "w5 w6", max_new_tokens=12)
    return result.outputs[0].tokens


@pytest.fixture(scope="module")
def plain_tokens():
    return generated()


def test_a_graph_that_passes_its_trial_is_the_default(plain_tokens, graph):
    assert batch.compiler_options(None) == graphs.COMPILER_OPTIONS
    assert generated() == plain_tokens


def test_options_that_the_compiler_refuses_give_way(plain_tokens, graph, monkeypatch, capsys):
    monkeypatch.setitem(graphs.COMPILER_OPTIONS, "xla_gpu_no_such_option", True)
    assert generated() == plain_tokens
    assert "does not run" in " ".join(capsys.readouterr().err.split())


def test_a_mesh_of_several_devices_gets_no_graph(graph):
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("data",))):
        assert batch.compiler_options(None) == {}


@pytest.mark.parametrize("good_calls", [0, 1], ids=["when recorded", "when updated"])
def test_a_graph_that_fails_only_on_the_real_program_gives_way(
    plain_tokens, graph, capsys, good_calls
):
    compile_, calls = jax.stages.Lowered.compile, []

    def failing(program, model, state, *rest):
        calls.append(None)
        if len(calls) <= good_calls:
            return program(model, state, *rest)
        jax.tree.map(lambda array: array.delete(), state)
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_NOT_SUPPORTED")

    def compile_badly(lowered, options=None):
        program = compile_(lowered, options)
        is_graph = options == graphs.COMPILER_OPTIONS
        return functools.partial(failing, program) if is_graph else program

    with mock.patch.object(jax.stages.Lowered, "compile", compile_badly):
        assert generated() == plain_tokens
    assert "CUDA_ERROR_NOT_SUPPORTED" in capsys.readouterr().err
