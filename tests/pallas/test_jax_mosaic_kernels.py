"""The kernels that JAX ships for the Mosaic GPU back end, in the simulator. Each is right, or its finding is a bug."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from small_integers import integers

import mgpu

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
A, B = integers(512, 256, dtype=np.float16), integers(256, 256, seed=1, dtype=np.float16)
EXPERTS, SIZES = integers(3, 256, 256, seed=2, dtype=np.float16), np.array([200, 0, 312], np.int32)
GROUPED = np.einsum("mk,mkn->mn", np.float32(A), np.float32(np.repeat(EXPERTS, SIZES, 0)))


def shipped(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}_mgpu")


def check(target, function, *arrays, multiprocessors=2):
    """With few multiprocessors, a persistent block takes several tiles and reuses its buffers."""
    with mgpu.target(target, multiprocessors=multiprocessors):
        return mgpu.sim.check(jax.jit(function), *arrays)
