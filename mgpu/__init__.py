"""A Python DSL for NVIDIA kernels that also run, and are checked, on a CPU."""

import importlib
from typing import TYPE_CHECKING

from mgpu import dialect, layouts, profiler, sim, tcgen05, tile
from mgpu.compiler.assembler import PerformanceWarning
from mgpu.compiler.pipeline import CompiledKernel, Resources
from mgpu.compiler.toolchain import ToolchainError
from mgpu.dialect import DialectBarrierRef, to_layout_attr
from mgpu.dialect.tile_value import Tile
from mgpu.fusion.fuse import fuse
from mgpu.fusion.fusible import fusible, is_fusing
from mgpu.fusion.interface import Epilogue, Fusion, Prologue
from mgpu.fusion.windows import Window
from mgpu.ir.targets import Target
from mgpu.ir.types import bitwidth, bytewidth, dtype_to_ir_type, is_signed
from mgpu.ir.values import bitcast, memref_ptr, ptr_as_memref
from mgpu.lang.array import FragmentedArray, Rounding, concatenate, copy_tiled, optimization_barrier
from mgpu.lang.array.combining import reduce, scan
from mgpu.lang.array.inline_ptx import inline_ptx
from mgpu.lang.array.random import random_bits, random_uniform
from mgpu.lang.array.reducer import Reducer
from mgpu.lang.array.searching import argmax, argmin, top_k
from mgpu.lang.copies.cp_async import await_cp_async, cp_async
from mgpu.lang.copies.tma.options import AsyncCopyImplementation, CopyPartition, OOBFillMode
from mgpu.lang.core.control import ForResult, Variable, fori, if_else, loop, when, while_loop
from mgpu.lang.core.divisibility import is_known_divisible
from mgpu.lang.core.groups import group_barrier, in_group
from mgpu.lang.core.intrinsics import clock, globaltimer, nanosleep, prmt, redux, shfl_bfly, smid, warp_tree_reduce
from mgpu.lang.core.partition import Partition, Partition1D
from mgpu.lang.core.printing import debug_print
from mgpu.lang.core.scalars import Scalar, c, ceil_div, maximum, minimum, select
from mgpu.lang.core.threads import (
    ThreadSubset,
    block_barrier,
    block_idx,
    cluster_barrier,
    cluster_idx,
    commit_global,
    commit_shared,
    lane_idx,
    single_thread,
    single_thread_predicate,
    thread_idx,
    warp_barrier,
    warp_idx,
    warpgroup_barrier,
    warpgroup_idx,
)
from mgpu.lang.launch.context import GLOBAL_BROADCAST, LaunchContext
from mgpu.lang.launch.dependent_launch import griddepcontrol_launch_dependents, griddepcontrol_wait
from mgpu.lang.launch.launch_control import query_cluster_cancel, try_cluster_cancel
from mgpu.lang.launch.reallocation import set_max_registers
from mgpu.lang.launch.spec import LoweringSemantics
from mgpu.lang.memory.addresses import is_smem_ref, known_alignment
from mgpu.lang.memory.clusters import get_cluster_ref
from mgpu.lang.memory.indexing import DynamicSlice, ds, tile_shape
from mgpu.lang.memory.outputs import allow_unwritten
from mgpu.lang.memory.refs import (
    Ref,
    memref_fold,
    memref_load,
    memref_reinterpret,
    memref_reshape,
    memref_slice,
    memref_store,
    memref_transpose,
    memref_unfold,
    memref_unsqueeze,
)
from mgpu.lang.memory.scratch import Union, artificial_shared_memory_limit
from mgpu.lang.memory.transforms import MemRefTransform, TileTransform, TransposeTransform
from mgpu.lang.memory.workspace import Workspace
from mgpu.lang.sync.barriers import Barrier, BarrierRef
from mgpu.lang.sync.cluster_barriers import ClusterBarrier, CollectiveBarrierRef
from mgpu.lang.sync.cta_barriers import CtaBarrier, CtaBarrierRef
from mgpu.lang.sync.grid_barrier import GridBarrier, GridBarrierRef
from mgpu.lang.sync.ring import Ring, RingRef, Slot
from mgpu.lang.sync.semaphores import Semaphore, SemaphoreRef
from mgpu.lang.tensor_cores.accumulator import WGMMAAccumulator
from mgpu.lang.tensor_cores.gemm.accumulators import GemmAccumulator
from mgpu.lang.tensor_cores.gemm.api import GemmScratch, gemm
from mgpu.lang.tensor_cores.gemm.operands import GemmOperand
from mgpu.lang.tensor_cores.mma import MMALayouts, mma
from mgpu.lang.tensor_cores.tcgen05.allocation import TMEM
from mgpu.lang.tensor_cores.wgmma import wgmma, wgmma_commit, wgmma_wait
from mgpu.layouts import (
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
    WGMMA_LAYOUT_UPCAST_2X,
    WGMMA_LAYOUT_UPCAST_4X,
    WGMMA_ROW_LAYOUT,
    WGMMA_TRANSPOSED_LAYOUT,
    FragmentedLayout,
    Replicated,
    ThreadGroup,
    TiledLayout,
    Tiling,
    Unreduced,
    WGSplatFragLayout,
    WGStridedFragLayout,
    tmem_native_layout,
)
from mgpu.layouts.arithmetic import next_power_of_two
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP_SIZE
from mgpu.runtime.derivatives import custom_derivatives
from mgpu.runtime.devices import current_target, target
from mgpu.runtime.inspection import compile, explain
from mgpu.runtime.kernels import as_gpu_kernel
from mgpu.runtime.native import EXPORT_DISABLED_CHECKS
from mgpu.runtime.pytorch import as_torch_gpu_kernel
from mgpu.runtime.sharding import partitioned
from mgpu.runtime.tuning import autotune

# The kernel library imports this package as any user's code does, so it is loaded when it is first named.
if TYPE_CHECKING:
    from mgpu import ops, pallas
else:

    def __getattr__(name: str) -> object:
        if name in ("ops", "pallas"):
            return importlib.import_module(f"mgpu.{name}")
        raise AttributeError(f"module 'mgpu' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), "ops", "pallas"})


__all__ = [
    "EXPORT_DISABLED_CHECKS",
    "GLOBAL_BROADCAST",
    "TCGEN05_COL_LAYOUT",
    "TCGEN05_LAYOUT",
    "TCGEN05_ROW_LAYOUT",
    "TCGEN05_TRANSPOSED_LAYOUT",
    "TMA_INDICES_4_LAYOUT",
    "TMA_INDICES_LAYOUT",
    "TMEM",
    "TMEM_NATIVE_LAYOUT",
    "WARPGROUP_SIZE",
    "WARP_SIZE",
    "WGMMA_COL_LAYOUT",
    "WGMMA_LAYOUT",
    "WGMMA_LAYOUT_8BIT",
    "WGMMA_LAYOUT_UPCAST_2X",
    "WGMMA_LAYOUT_UPCAST_4X",
    "WGMMA_ROW_LAYOUT",
    "WGMMA_TRANSPOSED_LAYOUT",
    "AsyncCopyImplementation",
    "Barrier",
    "BarrierRef",
    "ClusterBarrier",
    "CollectiveBarrierRef",
    "CompiledKernel",
    "CopyPartition",
    "CtaBarrier",
    "CtaBarrierRef",
    "DialectBarrierRef",
    "DynamicSlice",
    "Epilogue",
    "ForResult",
    "FragmentedArray",
    "FragmentedLayout",
    "Fusion",
    "GemmAccumulator",
    "GemmOperand",
    "GemmScratch",
    "GridBarrier",
    "GridBarrierRef",
    "LaunchContext",
    "LoweringSemantics",
    "MMALayouts",
    "MemRefTransform",
    "OOBFillMode",
    "Partition",
    "Partition1D",
    "PerformanceWarning",
    "Prologue",
    "Reducer",
    "Ref",
    "Replicated",
    "Resources",
    "Ring",
    "RingRef",
    "Rounding",
    "Scalar",
    "Semaphore",
    "SemaphoreRef",
    "Slot",
    "Target",
    "ThreadGroup",
    "ThreadSubset",
    "Tile",
    "TileTransform",
    "TiledLayout",
    "Tiling",
    "ToolchainError",
    "TransposeTransform",
    "Union",
    "Unreduced",
    "Variable",
    "WGMMAAccumulator",
    "WGSplatFragLayout",
    "WGStridedFragLayout",
    "Window",
    "Workspace",
    "allow_unwritten",
    "argmax",
    "argmin",
    "artificial_shared_memory_limit",
    "as_gpu_kernel",
    "as_torch_gpu_kernel",
    "autotune",
    "await_cp_async",
    "bitcast",
    "bitwidth",
    "block_barrier",
    "block_idx",
    "bytewidth",
    "c",
    "ceil_div",
    "clock",
    "cluster_barrier",
    "cluster_idx",
    "commit_global",
    "commit_shared",
    "compile",
    "concatenate",
    "copy_tiled",
    "cp_async",
    "current_target",
    "custom_derivatives",
    "debug_print",
    "dialect",
    "ds",
    "dtype_to_ir_type",
    "explain",
    "fori",
    "fuse",
    "fusible",
    "gemm",
    "get_cluster_ref",
    "globaltimer",
    "griddepcontrol_launch_dependents",
    "griddepcontrol_wait",
    "group_barrier",
    "if_else",
    "in_group",
    "inline_ptx",
    "is_fusing",
    "is_known_divisible",
    "is_signed",
    "is_smem_ref",
    "known_alignment",
    "lane_idx",
    "layouts",
    "loop",
    "maximum",
    "memref_fold",
    "memref_load",
    "memref_ptr",
    "memref_reinterpret",
    "memref_reshape",
    "memref_slice",
    "memref_store",
    "memref_transpose",
    "memref_unfold",
    "memref_unsqueeze",
    "minimum",
    "mma",
    "nanosleep",
    "next_power_of_two",
    "ops",
    "optimization_barrier",
    "pallas",
    "partitioned",
    "prmt",
    "profiler",
    "ptr_as_memref",
    "query_cluster_cancel",
    "random_bits",
    "random_uniform",
    "reduce",
    "redux",
    "scan",
    "select",
    "set_max_registers",
    "shfl_bfly",
    "sim",
    "single_thread",
    "single_thread_predicate",
    "smid",
    "target",
    "tcgen05",
    "thread_idx",
    "tile",
    "tile_shape",
    "tmem_native_layout",
    "to_layout_attr",
    "top_k",
    "try_cluster_cancel",
    "warp_barrier",
    "warp_idx",
    "warp_tree_reduce",
    "warpgroup_barrier",
    "warpgroup_idx",
    "wgmma",
    "wgmma_commit",
    "wgmma_wait",
    "when",
    "while_loop",
]
