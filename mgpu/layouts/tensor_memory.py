"""Layouts of Blackwell's tensor memory, whose 128 lanes stand where a register layout has threads."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mgpu.layouts.arithmetic import next_power_of_two
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP_SIZE
from mgpu.layouts.radix import Table
from mgpu.layouts.tiled import Replicated, TiledLayout
from mgpu.layouts.tiling import Tiling

TMEM_MAX_COLS = 512
_FEWEST_COLUMNS = 32
_COLUMN_BITS = 32


@dataclasses.dataclass(frozen=True)
class TMEMLayout(TiledLayout):
    """Warps and lanes pick one of tensor memory's lanes, and each vector takes one of its 32-bit columns."""

    def as_tiled_layout(self) -> TiledLayout:
        """Returns the register layout in which thread i holds lane i."""
        return TiledLayout(self.tiling, self.warp_dims, self.lane_dims, self.vector_dim)

    def cols_in_shape(self, shape: Sequence[int], bitwidth: int) -> int:
        """Returns how many columns an array takes."""
        if self.vector_length * bitwidth > _COLUMN_BITS:
            raise ValueError(f"A column holds 32 bits, not {self.vector_length} elements of {bitwidth}. Pack fewer.")
        if len(shape) != 2:
            raise ValueError(f"Tensor memory holds matrices, and not shape {tuple(shape)}. Reshape it.")
        return self.bind(shape).slots // self.vector_length

    def cells(self, shape: Sequence[int]) -> Table:
        """Returns the flat index of the element at each [lane, column, place in the column].

        The tiles that share columns of the matrix lie together, so a slice of it is a range of columns here too.
        """
        bound = self.bind(shape)
        order = np.argsort(bound.slot_offsets % shape[-1] // self.base_tile_shape[-1], kind="stable")
        return bound.table[:, order].reshape(WARPGROUP_SIZE, -1, self.vector_length)

    def as_cells(self) -> "TMEMLayout":
        """Returns the layout with this one's packing whose rows are the lanes."""
        return tmem_default_layout(self.vector_length)


def allocated_columns(columns: int) -> int:
    """Returns the size of the smallest allocation that holds so many columns."""
    return max(_FEWEST_COLUMNS, next_power_of_two(columns))


def tmem_default_layout(packing: int = 1) -> TMEMLayout:
    """Returns the layout with one of 128 rows in each lane, and `packing` elements in each column."""
    return TMEMLayout(Tiling(((128, packing), (WARP_SIZE, packing))), (-4,), (-2,), -1)


def tmem_half_lane_layout(columns: int, packing: int = 1) -> TMEMLayout:
    """Returns the layout of 64 rows in which the upper half of each warp's lanes holds the right half of a row."""
    return TMEMLayout(Tiling(((64, columns), (16, columns // 2), (packing,))), (-5,), (-4, -3), -1)


def tmem_m64_collective_layout(columns: int, packing: int = 1) -> TMEMLayout:
    """Returns the layout of one block's 64 rows of a 2-CTA product: the upper 64 lanes hold the right half."""
    return TMEMLayout(Tiling(((64, columns), (WARP_SIZE, columns // 2), (packing,))), (-4, -5), (-3,), -1)


def fa_m64_collective_layout(columns: int) -> TiledLayout:
    """Returns the matrix-like register layout whose warps match `tmem_m64_collective_layout`."""
    return TiledLayout(Tiling(((64, columns), (WARP_SIZE, columns // 2), (8, 8), (2,))), (-6, -7), (-3, -2), -1)


def scales_layout() -> TMEMLayout:
    """Returns the layout of block scales, of which each warp's lanes hold a copy."""
    return TMEMLayout(Tiling(((128, 4), (WARP_SIZE, 4))), (Replicated(4),), (-2,), -1)


def b_scales_m64_collective_layout() -> TMEMLayout:
    """Returns the layout of B's scales in a 2-CTA product of 64 rows a block: each pair of warps has half."""
    return TMEMLayout(Tiling(((256, 4), (128, 4), (WARP_SIZE, 4))), (-6, Replicated(2)), (-2,), -1)


def sparse_meta_layout() -> TMEMLayout:
    """Returns the layout of sparse metadata: blocks of 128 rows by 64 two-bit indices, in four columns each."""
    return TMEMLayout(Tiling(((128, 64), (WARP_SIZE, 64), (16,))), (-5,), (-3,), -1)


def natural_layout(shape: Sequence[int], collective: bool, packing: int) -> TMEMLayout:
    """Returns the layout in which the tensor cores leave a product of this shape."""
    if len(shape) == 2 and shape[0] % 128 == 0:
        return tmem_default_layout(packing)
    if len(shape) != 2 or shape[0] != 64 or shape[1] % (2 * packing):
        raise ValueError(
            f"A matrix in tensor memory has 128 rows, or 64 and an even number of columns, unlike {tuple(shape)}. "
            "Pad it, or give it a layout."
        )
    return (tmem_m64_collective_layout if collective else tmem_half_lane_layout)(shape[1], packing)
