"""Blackwell's tensor memory and tensor cores."""

from mgpu.layouts import TCGEN05_COL_LAYOUT as COL_LAYOUT
from mgpu.layouts import TCGEN05_LAYOUT as LAYOUT
from mgpu.layouts import TCGEN05_ROW_LAYOUT as ROW_LAYOUT
from mgpu.layouts import TCGEN05_TRANSPOSED_LAYOUT as TRANSPOSED_LAYOUT
from mgpu.layouts import TMEM_NATIVE_LAYOUT
from mgpu.layouts.tensor_memory import (
    TMEMLayout,
    b_scales_m64_collective_layout,
    fa_m64_collective_layout,
    scales_layout,
    tmem_default_layout,
    tmem_half_lane_layout,
    tmem_m64_collective_layout,
)

__all__ = [
    "COL_LAYOUT",
    "LAYOUT",
    "ROW_LAYOUT",
    "TMEM_NATIVE_LAYOUT",
    "TRANSPOSED_LAYOUT",
    "TMEMLayout",
    "b_scales_m64_collective_layout",
    "fa_m64_collective_layout",
    "scales_layout",
    "tmem_default_layout",
    "tmem_half_lane_layout",
    "tmem_m64_collective_layout",
]
