"""The layout algebra: layouts, and plans to convert, reduce, broadcast and transfer them. NumPy only."""

from mgpu.layouts.convert import plan_broadcast, plan_convert
from mgpu.layouts.digits import FragmentedLayout, Layout, owners
from mgpu.layouts.flat import WGSplatFragLayout, WGStridedFragLayout, coalesced_layout
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP, WARPGROUP_SIZE, ThreadGroup
from mgpu.layouts.memory import Memory
from mgpu.layouts.named import (
    TCGEN05_COL_LAYOUT,
    TCGEN05_LAYOUT,
    TCGEN05_ROW_LAYOUT,
    TCGEN05_TRANSPOSED_LAYOUT,
    TMA_INDICES_4_LAYOUT,
    TMA_INDICES_LAYOUT,
    TMEM_NATIVE_LAYOUT,
    WGMMA_COL_LAYOUT,
    WGMMA_LAYOUT,
    WGMMA_LAYOUT_8BIT,
    WGMMA_LAYOUT_ACC_32BIT,
    WGMMA_LAYOUT_UPCAST_2X,
    WGMMA_LAYOUT_UPCAST_4X,
    WGMMA_ROW_LAYOUT,
    WGMMA_TRANSPOSED_LAYOUT,
    tiled_copy_smem_gmem_layout,
    tmem_native_layout,
)
from mgpu.layouts.pictures import Picture, draw, draw_banks, draw_conversion
from mgpu.layouts.radix import Axis, Digit
from mgpu.layouts.reduce import plan_reduce, plan_scan
from mgpu.layouts.staging import Scratch, ScratchTooSmall
from mgpu.layouts.tables import from_function
from mgpu.layouts.tiled import Replicated, TiledLayout, Unreduced
from mgpu.layouts.tiling import Tiling
from mgpu.layouts.transfer import TransferPlanDerivationError, plan_transfer

__all__ = [
    "TCGEN05_COL_LAYOUT",
    "TCGEN05_LAYOUT",
    "TCGEN05_ROW_LAYOUT",
    "TCGEN05_TRANSPOSED_LAYOUT",
    "TMA_INDICES_4_LAYOUT",
    "TMA_INDICES_LAYOUT",
    "TMEM_NATIVE_LAYOUT",
    "WARPGROUP",
    "WARPGROUP_SIZE",
    "WARP_SIZE",
    "WGMMA_COL_LAYOUT",
    "WGMMA_LAYOUT",
    "WGMMA_LAYOUT_8BIT",
    "WGMMA_LAYOUT_ACC_32BIT",
    "WGMMA_LAYOUT_UPCAST_2X",
    "WGMMA_LAYOUT_UPCAST_4X",
    "WGMMA_ROW_LAYOUT",
    "WGMMA_TRANSPOSED_LAYOUT",
    "Axis",
    "Digit",
    "FragmentedLayout",
    "Layout",
    "Memory",
    "Picture",
    "Replicated",
    "Scratch",
    "ScratchTooSmall",
    "ThreadGroup",
    "TiledLayout",
    "Tiling",
    "TransferPlanDerivationError",
    "Unreduced",
    "WGSplatFragLayout",
    "WGStridedFragLayout",
    "coalesced_layout",
    "draw",
    "draw_banks",
    "draw_conversion",
    "from_function",
    "owners",
    "plan_broadcast",
    "plan_convert",
    "plan_reduce",
    "plan_scan",
    "plan_transfer",
    "tiled_copy_smem_gmem_layout",
    "tmem_native_layout",
]
