"""Adding up the partial sums that a row kernel's blocks leave for each column."""

from typing import Any

import jax
import numpy as np

import mgpu

_SUMMED_AT_ONCE = 64


def sum_columns(matrix: jax.Array, dtype: Any) -> jax.Array:
    """Adds up rows in a tree, so that the order is the same in every run."""
    rows, length = matrix.shape
    bands, width = mgpu.ceil_div(rows, _SUMMED_AT_ONCE), mgpu.ceil_div(length, mgpu.WARPGROUP_SIZE)
    result = jax.ShapeDtypeStruct((bands, length), dtype if bands == 1 else np.float32)

    def sum_bands(ctx: mgpu.LaunchContext, source: Any, out: Any, _: Any) -> None:
        band, across = divmod(mgpu.block_idx(), width)
        column = across * mgpu.WARPGROUP_SIZE + mgpu.thread_idx()
        with mgpu.when(column < length):
            numbers = [band * _SUMMED_AT_ONCE + i for i in range(min(rows, _SUMMED_AT_ONCE))]
            values = [mgpu.memref_load(source, (mgpu.minimum(row, rows - 1), column)) for row in numbers]
            total: Any = sum(mgpu.select(row < rows, value, 0.0) for row, value in zip(numbers, values, strict=True))
            mgpu.memref_store(total.astype(result.dtype), out, (band, column))

    sums = mgpu.as_gpu_kernel(sum_bands, (bands * width, 1, 1), (mgpu.WARPGROUP_SIZE, 1, 1), matrix, result, ())(matrix)
    return sums[0] if bands == 1 else sum_columns(sums, dtype)
