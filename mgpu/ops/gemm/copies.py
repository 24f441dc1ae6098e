"""Rewriting an operand that TMA cannot take, where that is cheaper than staging it for tile after tile."""

import math
from collections.abc import Callable
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.feed import staging_layout
from mgpu.ops.gemm.scheduler import unravel
from mgpu.ops.warpgroups import SWIZZLE, block_of

_ROWS = 128
_ROW_UNIT_BYTES = 16


def launch_by_tiles(fusion: mgpu.Fusion, compute: Callable[[Any, Any, Any], mgpu.FragmentedArray]) -> Any:
    """Launches a block for each tile of the result, which is `compute(corner, shape, layout)`."""
    *batch, rows, columns = fusion.result.shape
    shape = (_ROWS, SWIZZLE // fusion.result.dtype.itemsize)
    counts = (*batch, mgpu.ceil_div(rows, shape[0]), mgpu.ceil_div(columns, shape[1]))

    def copy_tiles(ctx: mgpu.LaunchContext, _: Any) -> None:
        *matrix, row, column = unravel(mgpu.block_idx(), counts)
        corner = (*matrix, row * shape[0], column * shape[1])
        fusion.result.store(compute(corner, shape, staging_layout(*shape)), corner)

    return fusion.launch(copy_tiles, (math.prod(counts), 1, 1), block_of(1), ())


def _padded_shape(x: Any) -> jax.ShapeDtypeStruct:
    unit = _ROW_UNIT_BYTES // x.dtype.itemsize
    return jax.ShapeDtypeStruct((*x.shape[:-1], mgpu.ceil_div(x.shape[-1], unit) * unit), x.dtype)


@mgpu.fusible(_padded_shape, batched=True)
def with_padded_rows(fusion: mgpu.Fusion) -> Any:
    """Returns a row-major copy of an array, whose rows are filled up with zeros to a multiple of 16 bytes."""
    return launch_by_tiles(fusion, fusion.operands[0].load)


def has_padded_rows(x: Any) -> bool:
    """Returns whether TMA can step over an array's rows."""
    return bool(x.shape[-1] * jax.dtypes.itemsize_bits(x.dtype) % (8 * _ROW_UNIT_BYTES) == 0)


def along_k(x: jax.Array, is_k_major: bool, rereads: int) -> jax.Array:
    """Returns an operand as `(..., rows, K)`. Call it under `mgpu.fuse`, where the views cost nothing.

    With `rereads`, an estimate of how often each tile is loaded, it may first be copied.
    """
    view = x if is_k_major else x.mT
    suits_tma = has_padded_rows(x) and (is_k_major or x.dtype.itemsize in (2, 8))  # f64 never meets wgmma.
    if suits_tma or rereads < 4:
        return view
    # Without the barrier, the slice would move into the copy and undo its padding.
    padded: jax.Array = jax.lax.optimization_barrier(with_padded_rows(view))
    return padded[..., : view.shape[-1]]
