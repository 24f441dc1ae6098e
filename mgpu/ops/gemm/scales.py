"""Rearranging block scales into the 512-byte blocks in which they travel to tensor memory."""

from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.gemm.problem import Problem

BLOCK_ROWS, BLOCK_SCALES = 128, 4
BLOCK_SHAPE = (32, 16)


def scales_per_step(problem: Problem) -> int:
    """Returns how many scales a row has in one step along K."""
    return problem.scale_run and problem.tile_k // problem.scale_run


def blocked_scales(scales: jax.Array) -> jax.Array:
    """Returns `(rows, count)` scales as `(rows / 128, count / 4, 32, 16)`. Padding is zero bits, which is no NaN."""
    rows, count = scales.shape
    down, across = mgpu.ceil_div(rows, BLOCK_ROWS), mgpu.ceil_div(count, BLOCK_SCALES)

    def block_scales(ctx: mgpu.LaunchContext, source: Any, out: Any, _: Any) -> None:
        block = divmod(mgpu.block_idx().astype(np.int64), across)
        row = block[0] * BLOCK_ROWS + mgpu.thread_idx()
        quarter, lane = divmod(mgpu.thread_idx(), BLOCK_SHAPE[0])
        for i in range(BLOCK_SCALES):
            column = block[1] * BLOCK_SCALES + i
            nearest = mgpu.memref_load(source, (mgpu.minimum(row, rows - 1), mgpu.minimum(column, count - 1)))
            value = mgpu.select((row < rows) & (column < count), nearest, mgpu.c(0, np.int8))
            mgpu.memref_store(value, out, (*block, lane, quarter * BLOCK_SCALES + i))

    raw = scales.view(np.int8)
    result = jax.ShapeDtypeStruct((down, across, *BLOCK_SHAPE), np.int8)
    kernel = mgpu.as_gpu_kernel(block_scales, (down * across, 1, 1), (BLOCK_ROWS, 1, 1), raw, result, ())
    return kernel(raw).view(scales.dtype)
