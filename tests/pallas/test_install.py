"""What `install` changes and undoes, and Mosaic GPU's kernels under the checker and the commands."""

import subprocess
import sys
import textwrap

import jax
import jax.experimental.mosaic.gpu as mosaic
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from target_runs import simulated, simulator_only

import mgpu
from mgpu.ir import jax_internals
from mgpu.tools import cli

X = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)


@pytest.fixture(scope="module")
def _installed():
    """These tests install for themselves."""


def portable(x, **options):
    def kernel(x, out):
        out[...] = x[...] + 1

    return pl.pallas_call(kernel, out_shape=x, **options)(x)


def through_shared(x, semantics="Lane", commits=True):
    def kernel(x, out, shared, barrier):
        plgpu.copy_gmem_to_smem(x, shared, barrier)
        plgpu.barrier_wait(barrier)
        shared[...] = shared[...] * 2
        if commits:
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(shared, out)
        plgpu.wait_smem_to_gmem(0)

    params = plgpu.CompilerParams(lowering_semantics=getattr(plgpu.LoweringSemantics, semantics))
    scratch = plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()
    return plgpu.kernel(kernel, out_type=jax.typeof(x), scratch_types=scratch, compiler_params=params)(x)


@simulator_only
def test_nothing_changes_before_or_after():
    def is_stock():
        with pytest.raises(ValueError, match="Only interpret mode"):
            portable(X)
        return not hasattr(jax.devices()[0], "core_count")

    assert is_stock()
    with mgpu.pallas.install(), mgpu.target("sm_100a:16"):
        with mgpu.pallas.install():
            assert (jax.devices()[0].compute_capability, jax.devices()[0].core_count) == ("10.0", 16)
        assert mgpu.sim.check(portable, X).launches == 1
        assert mgpu.sim.check(lambda x: portable(x, interpret=True), X).launches == 0
    assert is_stock()


def test_an_unknown_release_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.13.0")
    jax_internals.pallas.cache_clear()
    with pytest.raises(ImportError, match=r"this is jax 0\.13\.0"):
        mgpu.pallas.install()


@pytest.mark.parametrize("semantics, target", [("Lane", "sm_90a"), ("Warpgroup", "sm_100a")])
def test_a_mosaic_kernel_runs_and_compiles(semantics, target):
    with mgpu.pallas.install(), mgpu.target(target):
        np.testing.assert_array_equal(simulated(lambda x: through_shared(x, semantics), X), 2 * X)
        first, second = mgpu.compile(lambda x: portable(through_shared(x, semantics)), X)
    assert (first.target, second.name) == (target, "mgpu_kernel") and "cp.async.bulk" in first.ptx


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="It needs a GPU.")
@pytest.mark.parametrize("replace", [False, True])
def test_a_gpu_keeps_jaxs_compiler_unless_asked(replace):
    with mgpu.pallas.install(replace_mosaic=replace):
        lowered = jax.jit(through_shared).lower(X)
        assert ("mosaic_gpu_v2" in lowered.as_text()) != replace
        np.testing.assert_array_equal(lowered.compile()(X), 2 * X)


def test_a_finding_has_the_users_line_and_advises_in_pallas():
    with mgpu.pallas.install(), mgpu.target("sm_90a"):
        (finding,) = mgpu.sim.check(lambda x: through_shared(x, commits=False), X).findings
    first = through_shared.__code__.co_firstlineno
    assert finding.locations == ((__file__, first + 7), (__file__, first + 4))
    assert finding.message.endswith("(In Pallas: plgpu.commit_smem().)")


def test_mosaic_gpus_own_kernel_updates_in_place():
    def body(ctx, x, total, out, _):
        values = mosaic.FragmentedArray.load_strided(x)
        (values + mosaic.FragmentedArray.load_strided(total)).store_untiled(total)
        (values * 2).store_untiled(out)

    with mgpu.pallas.install(), mgpu.target("sm_90a"), jax.default_device("cpu"), mlir.make_ir_context():
        with mlir.ir.Location.unknown():
            kernel = mosaic.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), X, X, (), inout_shape=X)
        np.testing.assert_array_equal(simulated(kernel, X, X * 3), [2 * X, 4 * X])


PROGRAM = """
    import jax.numpy as jnp
    from jax.experimental import pallas as pl

    def kernel(x_ref, out_ref):
        out_ref[:64] = x_ref[:64]

    def half(x):
        return pl.pallas_call(kernel, out_shape=x)(x)

    def test_half():
        half(jnp.ones(128)).block_until_ready()
"""


def test_the_commands_take_an_unchanged_program(tmp_path, capsys):
    (path := tmp_path / "program.py").write_text(textwrap.dedent(PROGRAM))
    assert cli.main(["check", f"{path}:half", "--args", "f32:128"]) == 1
    assert "never writes 256 of the 512 bytes of output 0 (out_ref)" in capsys.readouterr().out
    assert cli.main(["inspect", f"{path}:half", "--args", "f32:128"]) == 0
    assert "kernel for sm_" in capsys.readouterr().out


@simulator_only
def test_the_pytest_option_fails_a_test_that_has_a_finding(tmp_path):
    (tmp_path / "test_program.py").write_text(textwrap.dedent(PROGRAM))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "mgpu.pallas.plugin"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1 and "never writes 256" in run.stdout, run.stdout
