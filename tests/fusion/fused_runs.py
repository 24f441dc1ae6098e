"""Running fused functions in tests, and finding what XLA is left to do around their kernels."""

import functools
import math
import re

import jax
import numpy as np
from matmul_runs import checked

import mgpu
from mgpu.ops.gemm.copies import launch_by_tiles

# XLA would otherwise skip roundings to bf16 between operations.
rounding_jit = functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
_FREE = {"parameter", "custom-call", "get-tuple-element", "tuple", "bitcast", "constant"}


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def xla_work(fn, *args, donated=()):
    """Returns XLA's own instructions that make more than a few elements."""
    text = jax.jit(fn, donate_argnums=donated).lower(*args).compile().as_text()
    work = []
    for types, opcode in re.findall(r"^ +(?:ROOT )?\S+ = (.*?) ([a-z-]+)\(", text[text.index("\nENTRY") :], re.M):
        sizes = [math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", types)]
        if opcode not in _FREE and max(sizes, default=1) > 4:
            work.append(f"{types} {opcode}")
    return work


def as_one_kernel(fn, *args, target="sm_90a", donated=()):
    """Returns the checked result of a function that must be a single kernel and nothing else."""
    fn = jax.jit(fn)  # So that it is traced once.
    with mgpu.target(target):
        assert len(mgpu.compile(fn, *args)) == 1
        if target == "sm_90a":
            assert not (work := xla_work(fn, *args, donated=donated)), work
    return checked(fn, *args, target=target)


def assert_same(actual, expected):
    """Compares two pytrees bit for bit, but for the signs of zeros and NaNs."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_array_equal(np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64))


@mgpu.fusible(lambda x: x, batched=True)
def copy(fusion):
    """The least kernel that can be fused: whatever it computes, its neighbours brought."""
    return launch_by_tiles(fusion, fusion.operands[0].load)
