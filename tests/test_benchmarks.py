"""The kernels that the scripts in benchmarks/ bring along are right, and free of hazards, on small shapes."""

import pathlib
import runpy

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small_integers import integers
from target_runs import checked, on_target

import mgpu
from mgpu.tools.bench.measure import random_inputs, relative_error

FOLDER = pathlib.Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    with on_target("sm_90a"):
        yield lambda name: runpy.run_path(str(FOLDER / f"{name}.py"))


def test_the_two_levels_agree(script):
    case = script("tile_level")["case"](128, 256, 320)
    arrays = [integers(*x.shape, dtype=x.dtype) for x in case.inputs]
    assert_array_equal(checked(case.peer, *arrays), checked(case.ours, *arrays))


@pytest.mark.exhaustive
def test_the_tile_kernels_equal_their_references(script):
    own = script("tile_kernels")
    for case in (own["norm_rope"](2, 8, 128), own["w4a16"](16, 128, 256), own["scan"](1, 128, 1, 64, 64)):
        arrays = random_inputs(case)
        expected = (case.reference or case.peer)(*arrays)
        assert relative_error(checked(case.ours, *arrays), expected) < case.tolerance


def test_a_chain_of_dependent_launches(script):
    chain = script("dependent_launch")["chain"]
    x, rotation = integers(64, 128, dtype=np.float16), np.roll(np.eye(128, dtype=np.float16), 1, axis=1)
    run = jax.jit(chain(mgpu.as_gpu_kernel, x, rotation, uses_pdl=True, length=3))
    assert_array_equal(checked(run, x, rotation), np.roll(x, 3, axis=1))
