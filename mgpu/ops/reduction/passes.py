"""Reducing any axes, as a series of launches that each take one run of them."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mgpu
from mgpu.ops.reduction import kernel
from mgpu.ops.reduction.kernel import Pass
from mgpu.ops.reduction.tiling import choose_tiling

# Each operation, and the one that joins its partial results.
JOINED_BY = {
    **{op: op for op in ("sum", "prod", "max", "min", "and", "or", "xor")},
    "abssum": "sum",
    "absmax": "max",
}
NEED_AN_ELEMENT = ("max", "min", "absmax")


def reduce_axes(x: jax.Array, op: str, axes: tuple[int, ...], nan_propagate: bool = True, dtype: Any = None) -> Any:
    """Returns `reduce` of checked arguments, rounded once to `dtype` if there is one."""
    dtype = x.dtype if dtype is None else dtype
    kept = tuple(size for dim, size in enumerate(x.shape) if dim not in axes)
    if not math.prod(kept):
        return jnp.empty(kept, dtype)
    # The kernel takes one run of neighbouring axes at a time, the longest first.
    dims = [dim for dim, size in enumerate(x.shape) if size != 1]
    groups = [(is_reduced, list(run)) for is_reduced, run in itertools.groupby(dims, axes.__contains__)]
    sizes = [math.prod(x.shape[dim] for dim in run) for _, run in groups] + [1]
    runs = [number for number, (is_reduced, _) in enumerate(groups) if is_reduced] or [len(groups)]
    runs.sort(key=lambda run: (sizes[run] > 0, -sizes[run]))

    is_rounded = mgpu.is_signed(x.dtype) is None and x.dtype.itemsize < (2 if op in NEED_AN_ELEMENT else 4)
    accumulator = np.dtype(np.float32) if is_rounded else x.dtype
    while runs:
        shape = (math.prod(sizes[: runs[0]]), sizes[runs[0]], math.prod(sizes[runs[0] + 1 :]))
        if not shape[0] * shape[2]:  # Another of the reduced runs is empty too.
            shape, runs = (math.prod(kept), 0, 1), runs[:1]
        tiling = choose_tiling(shape, 8 * x.dtype.itemsize, mgpu.current_target().multiprocessors)
        sizes[runs[0]] = tiling.splits
        runs = runs if tiling.splits > 1 else runs[1:]
        work = Pass(op, nan_propagate, x.dtype, accumulator, accumulator if runs else dtype)
        x, op = kernel.build(shape, work, tiling)(x.reshape(shape)), JOINED_BY[op]
    return x.reshape(kept)
