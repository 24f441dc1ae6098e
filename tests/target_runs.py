"""Runs a test for any target: on the GPU if that can run the target's PTX, and otherwise in the simulator."""

import contextlib

import jax

import mgpu
from mgpu.ir.targets import TARGETS


@contextlib.contextmanager
def on_target(name):
    own, wanted = mgpu.current_target(), TARGETS[name]
    fits = own.name == name or (wanted.is_portable and wanted.capability < own.capability)
    with mgpu.target(name), jax.default_device(jax.devices(None if fits else "cpu")[0]):
        yield
