"""Runs small kernels for the language's tests."""

import jax
import numpy as np
from target_runs import checked

import mgpu


def array(shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def counting(shape, dtype=np.float32):
    """Returns 1, 2, 3, ..., so that no element looks like a zero fill."""
    return np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape).astype(dtype)


def build(body, inputs=(), out=(), scratch=(), *, threads=128, blocks=1, **options):
    grid = blocks if isinstance(blocks, tuple) else (blocks, 1, 1)
    return mgpu.as_gpu_kernel(body, grid, (threads, 1, 1), tuple(inputs), out, scratch, **options)


def run(body, inputs, out, scratch=(), inouts=(), **options):
    """Returns a kernel's results. The simulator must also find no hazard in it."""
    kernel = build(body, inputs, out, scratch, inout_shape=tuple(inouts), **options)
    return checked(kernel, *inputs, *inouts)
