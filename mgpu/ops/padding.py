"""Changing the length of a matrix's rows, for kernels whose TMA copies need them to be multiples of 16 bytes."""

from typing import Any

import jax
import numpy as np

import mgpu

_THREADS = 256
_ELEMENTS_PER_THREAD = 8
_ROW_UNIT_BYTES = 16


def padded_length(columns: int, dtype: Any) -> int:
    """Returns the shortest row of at least `columns` elements that TMA can step over."""
    unit = _ROW_UNIT_BYTES // np.dtype(dtype).itemsize
    return int(mgpu.ceil_div(columns, unit) * unit)


def with_row_length(x: jax.Array, columns: int) -> jax.Array:
    """Returns a matrix whose rows are cut to `columns` elements, or filled up to that with zeros."""
    return x if x.shape[1] == columns else _copy_rows(jax.ShapeDtypeStruct((x.shape[0], columns), x.dtype), x)


def zeros(shape: tuple[int, int], dtype: Any) -> jax.Array:
    """Returns a matrix of zeros."""
    return _copy_rows(jax.ShapeDtypeStruct(shape, dtype))


def _copy_rows(result: jax.ShapeDtypeStruct, *source: jax.Array) -> jax.Array:
    rows, columns = result.shape
    # Each block takes a patch whose width is a power of two, so that no thread divides.
    patch = _THREADS * _ELEMENTS_PER_THREAD
    width = min(patch, 1 << (columns - 1).bit_length())
    height, patches_per_row = patch // width, mgpu.ceil_div(columns, width)

    def resize_rows(ctx: mgpu.LaunchContext, *refs: Any) -> None:
        *inputs, out, _ = refs
        down, across = divmod(mgpu.block_idx().astype(np.int64), patches_per_row)
        offsets = [divmod(mgpu.thread_idx() + i * _THREADS, width) for i in range(_ELEMENTS_PER_THREAD)]
        places = [(down * height + row, across * width + column) for row, column in offsets]
        zero = mgpu.c(0, result.dtype)
        # All the loads come before the first store, so that they are in flight together.
        values = [_load_or(zero, inputs[0], place) if inputs else zero for place in places]
        for (row, column), value in zip(places, values, strict=True):
            with mgpu.when((row < rows) & (column < columns)):
                mgpu.memref_store(value, out, (row, column))

    grid = (mgpu.ceil_div(rows, height) * patches_per_row, 1, 1)
    return mgpu.as_gpu_kernel(resize_rows, grid, (_THREADS, 1, 1), source, result, ())(*source)


def _load_or(fill: Any, ref: Any, place: tuple[Any, Any]) -> Any:
    (row, column), (rows, columns) = place, ref.type.shape
    nearest = mgpu.memref_load(ref, (mgpu.minimum(row, rows - 1), mgpu.minimum(column, columns - 1)))
    return mgpu.select(column < columns, nearest, fill)
