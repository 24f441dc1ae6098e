import pathlib
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_integers import integers
from small_kernels import X, adder, array, kernel, tma_scaler

import mgpu
from mgpu.runtime import payload

STORED = pathlib.Path(__file__).parent / "stored"


def exported(function, *args, **options):
    return bytes(jax.export.export(function, disabled_checks=mgpu.EXPORT_DISABLED_CHECKS, **options)(*args).serialize())


def call(stored, *args):
    return jax.export.deserialize(bytearray(stored)).call(*args)


def test_it_runs_in_a_process_that_only_imports_mgpu():
    scale, check = tma_scaler(uses_pdl=True), kernel(lambda ctx, _: mgpu.debug_print("ran"), (), ())
    function = jax.jit(lambda x: (check(), jax.vmap(scale, (0, None))(x, 2.0))[1])
    script = (
        "import sys, jax, mgpu; f = jax.export.deserialize(bytearray(sys.stdin.buffer.read()));"
        "total = float(f.call(jax.numpy.ones((3, 16, 32))).sum()); jax.effects_barrier(); print(total)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=exported(function, array(3, 16, 32)))
    assert sorted(printed.split()) == [b"3072.0", b"ran"]


@pytest.mark.parametrize("version", range(1, payload.FORMAT_VERSION + 1))
def test_what_a_release_stored_still_runs(version):
    """Each file doubles 16 rows of 32 through tensor maps, on the CPU and on Hopper. Never regenerate one."""
    stored, x = (STORED / f"format_{version}.jaxexport").read_bytes(), integers(16, 32)
    if mgpu.current_target().name != "sm_90a":
        x = jax.device_put(x, jax.devices("cpu")[0])
    assert_array_equal(call(stored, x), 2 * x)


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="The simulator runs any target.")
def test_the_wrong_gpu_is_named():
    with mgpu.target("sm_100a" if mgpu.current_target().name == "sm_90a" else "sm_90a"):
        stored = exported(adder(), X)
    with pytest.raises(Exception, match=r"built for sm_\d+, and this GPU is sm_\d+"):
        np.asarray(call(stored, X))


def test_a_symbolic_batch_is_refused():
    with pytest.raises(NotImplementedError, match="fixed shapes"):
        exported(jax.jit(jax.vmap(adder())), array(*jax.export.symbolic_shape("n, 128")))
