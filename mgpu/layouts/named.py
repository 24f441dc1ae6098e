"""The layouts that hardware instructions use, under Mosaic GPU's names."""

import math

from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.tiled import Replicated, TiledLayout
from mgpu.layouts.tiling import Tiling


def _matrix_layout(rows: int, vector_length: int) -> TiledLayout:
    """Each warp takes a band of rows; in 8 rows of it, four lanes share a row and hold one vector each."""
    columns = 4 * vector_length
    tiles = ((rows, columns), (rows // 4, columns), (8, columns), (vector_length,))
    return TiledLayout(Tiling(tiles), warp_dims=(-7,), lane_dims=(-3, -2), vector_dim=-1)


def _transposed_matrix_layout(rows: int) -> TiledLayout:
    """`_matrix_layout(rows, 2)` with each 2x2 block transposed, so that vectors run down columns."""
    tiles = ((rows, 8), (rows // 4, 8), (8, 8), (2, 2), (2, 1))
    return TiledLayout(Tiling(tiles), warp_dims=(-10,), lane_dims=(-6, -3, -5), vector_dim=-2)


# wgmma's accumulator, and its 16-bit, 8-bit and tf32 left operands (PTX ISA, "Register Fragments and Shared Memory
# Matrix Layouts").
WGMMA_LAYOUT = _matrix_layout(64, 2)
WGMMA_LAYOUT_8BIT = _matrix_layout(64, 4)
WGMMA_LAYOUT_TF32 = _matrix_layout(64, 1)
WGMMA_LAYOUT_ACC_32BIT = TiledLayout(Tiling((*WGMMA_LAYOUT.tiling.tiles, (1,))), (-8,), (-4, -3), -1)
WGMMA_ROW_LAYOUT = WGMMA_LAYOUT.reduce((1,))
WGMMA_COL_LAYOUT = WGMMA_LAYOUT.reduce((0,))
WGMMA_TRANSPOSED_LAYOUT = _transposed_matrix_layout(64)

# Longer vectors, for loading narrow types. Each step towards WGMMA_LAYOUT is one exchange between two lanes.
WGMMA_LAYOUT_UPCAST_2X = TiledLayout(Tiling(((64, 16), (16, 16), (8, 16), (8,), (4,))), (-8,), (-4, -2, -3), -1)
WGMMA_LAYOUT_UPCAST_4X = _matrix_layout(64, 8)

# What tcgen05.ld.16x256b leaves in registers.
TCGEN05_LAYOUT = _matrix_layout(128, 2)
TCGEN05_ROW_LAYOUT = TCGEN05_LAYOUT.reduce((1,))
TCGEN05_COL_LAYOUT = TCGEN05_LAYOUT.reduce((0,))
TCGEN05_TRANSPOSED_LAYOUT = _transposed_matrix_layout(128)

# Row indices for TMA's gather and scatter, which take four rows at a time: dealt to the warps, or held by all.
TMA_INDICES_LAYOUT = TiledLayout(Tiling(((16,), (4,))), (-2,), (Replicated(WARP_SIZE),), -1)
TMA_INDICES_4_LAYOUT = TiledLayout(Tiling(((4,),)), (Replicated(4),), (Replicated(WARP_SIZE),), -1)


def tmem_native_layout(vector_length: int) -> TiledLayout:
    """Returns the layout in which each thread holds one of 128 rows, as tensor memory's lanes do."""
    return TiledLayout(Tiling(((128, vector_length), (WARP_SIZE, vector_length))), (-4,), (-2,), -1)


TMEM_NATIVE_LAYOUT = tmem_native_layout(2)


def tiled_copy_smem_gmem_layout(row_tiles: int, col_tiles: int, swizzle: int, bitwidth: int) -> TiledLayout:
    """Returns a layout for copying tiles of 8 rows by `swizzle` bytes, one warp to a tile."""
    column_warps = math.gcd(col_tiles, 4)
    row_warps = math.gcd(row_tiles, 4 // column_warps)
    columns = 8 * swizzle // bitwidth
    vector_length = max(1, min(128, 2 * swizzle) // bitwidth)
    rows_at_once = min(8, WARP_SIZE * vector_length // columns)
    tiles = ((8 * row_warps, columns * column_warps), (8, columns), (rows_at_once, columns), (vector_length,))
    warp_dims = (Replicated(4 // (row_warps * column_warps)), -7, -6)
    lane_dims = (Replicated(WARP_SIZE * vector_length // (rows_at_once * columns)), -3, -2)
    return TiledLayout(Tiling(tiles), warp_dims, lane_dims, -1).canonicalize()
