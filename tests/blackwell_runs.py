"""Runs a function on a Blackwell GPU if JAX has one, and otherwise in the simulator, which must find no hazard."""

import jax
import numpy as np
from target_runs import simulated

import mgpu


def on_blackwell(build, *args, target="sm_100a"):
    """`build()` returns the function. It is called here, so that its kernels are traced for Blackwell."""
    if jax.default_backend() != "cpu" and "tcgen05" in mgpu.current_target().features:
        return jax.tree.map(np.asarray, build()(*args))
    with mgpu.target(target), jax.default_device(jax.devices("cpu")[0]):
        return simulated(build(), *args)
