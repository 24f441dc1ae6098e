"""Reductions of a matrix, against XLA's."""

import functools
import math

import jax
import jax.numpy as jnp

from mgpu import ops
from mgpu.tools.workloads.case import Case, Shape, Workload


def _reduce(axis: int | None, shape: Shape, dtype: str, maximum: bool = False) -> Case:
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    ours = functools.partial(ops.reduce, op="max" if maximum else "sum", axis=axis)
    peer = functools.partial(jnp.max if maximum else jnp.sum, axis=axis)
    return Case((x,), jax.jit(ours), jax.jit(peer), math.prod(shape) * x.dtype.itemsize)


WORKLOADS = {
    f"reduce-{name}": Workload(
        functools.partial(_reduce, axis),
        dimensions="MxN",
        shapes=shapes,
        dtypes=("float32", "bfloat16"),
        switches={"maximum": "take the maximum, not the sum"},
        peer="XLA",
        peer_kernels="reduce|fusion",
        unit="TB/s",
    )
    for name, axis, shapes in (
        ("rows", 1, ((1 << 14, 1 << 14), (1 << 20, 1 << 8), (1 << 8, 1 << 20))),
        ("columns", 0, ((1 << 14, 1 << 14), (1 << 20, 1 << 8), (1 << 8, 1 << 20))),
        ("all", None, ((1 << 14, 1 << 14),)),
    )
}
