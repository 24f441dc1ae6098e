"""Pallas's kernels, unchanged, on mgpu: in the simulator, and where JAX no longer compiles them."""

from mgpu.pallas.hooks import install
from mgpu.pallas.operations import (
    CompilerParams,
    atomic_add,
    atomic_and,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_xor,
    dot,
    load,
    store,
)

__all__ = [
    "CompilerParams",
    "atomic_add",
    "atomic_and",
    "atomic_max",
    "atomic_min",
    "atomic_or",
    "atomic_xor",
    "dot",
    "install",
    "load",
    "store",
]
