"""Where a test's kernels run: on the GPU if that can run them, and otherwise in the simulator, under the checker."""

import contextlib

import jax
import numpy as np
import pytest

import mgpu
from mgpu.ir.targets import TARGETS

simulator_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="It needs the simulator.")


@contextlib.contextmanager
def on_target(name):
    """Builds for a target, and uses the GPU only if that can run the target's PTX."""
    own, wanted = mgpu.current_target(), TARGETS[name]
    fits = own.name == name or (wanted.is_portable and wanted.capability < own.capability)
    with mgpu.target(name), jax.default_device(jax.devices(None if fits else "cpu")[0]):
        yield


def simulated(function, *args, schedules=2):
    """Returns `function(*args)` from the simulator, which must find no hazard."""
    report = mgpu.sim.check(function, *args, schedules=schedules)
    assert not report.findings, str(report)
    return jax.tree.map(np.asarray, report.outputs)


def checked(function, *args):
    """Returns `function(*args)` from the GPU if there is one, and otherwise as `simulated` does."""
    if jax.default_backend() != "cpu":
        return jax.tree.map(np.asarray, function(*args))
    return simulated(function, *args)
