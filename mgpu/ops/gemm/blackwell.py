"""The Blackwell matmul kernel: persistent and warp-specialised, on pairs of blocks.

One warp issues TMA loads. One thread of each pair's first block has the tensor cores of both multiply into tensor
memory. A warpgroup stores the result. There are two accumulators, so one tile is stored while the next is computed.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import tcgen05
from mgpu.ops.gemm.blackwell_mainloop import BlackwellMainloop
from mgpu.ops.gemm.config import BARRIER_BYTES, Config, Problem
from mgpu.ops.gemm.epilogue import Epilogue, staging_scratch
from mgpu.ops.gemm.scheduler import BandScheduler

TILE_M = 128
_ACCUMULATORS = 2
_LOAD_WARP, _MULTIPLY_WARP = 4, 5
_MOST_STAGES = 8
_BAND = 8


def choose_blackwell_config(problem: Problem, multiprocessors: int, shared_memory_bytes: int) -> Config:
    """Returns the widest tile that still gives every multiprocessor work, with as many stages as fit."""
    blocks = 2 if problem.m > TILE_M else 1
    along_m, room = mgpu.ceil_div(problem.m, blocks * TILE_M), max(1, multiprocessors // blocks)
    # Scales come in blocks of 128 columns, and need part of the tensor memory that two wider tiles would fill.
    widths = (128,) if problem.scale_block else (256, 128, 128 if blocks == 2 else 64)
    tile_n = next((n for n in widths if along_m * (problem.n // n) >= room), widths[-1])
    clusters = min(room, along_m * mgpu.ceil_div(problem.n, tile_n))
    config = Config(TILE_M, tile_n, 1, 1, (blocks, 1), clusters, min(_BAND, along_m), overlap_stores=True)
    free = shared_memory_bytes - BARRIER_BYTES - _bytes(staging_scratch(problem, config, TILE_M))
    stages = min(_MOST_STAGES, free // _bytes(BlackwellMainloop(problem, config).slot()))
    return dataclasses.replace(config, stages=stages)


def _bytes(arrays: Any) -> int:
    return sum(array.size * jax.dtypes.itemsize_bits(array.dtype) // 8 for array in jax.tree.leaves(arrays))


def blackwell_matmul(problem: Problem, config: Config, operands: Any, result: Any) -> Callable[..., jax.Array]:
    """Returns the kernel for `operands`: `a` and `b`, and then their scales if the problem has any."""
    scheduler, mainloop = BandScheduler(problem, config), BlackwellMainloop(problem, config)
    paired = mainloop.paired

    def matmul(ctx: mgpu.LaunchContext, *refs: Any) -> None:
        *inputs, out, (ring, scales, staging, accumulators, filled, drained) = refs

        def take_turn(turn: Any) -> tuple[tcgen05.TMEMRef, Any, Any]:
            lap, index = divmod(turn, _ACCUMULATORS)
            return accumulators.slice(slice(None), mgpu.ds(index * config.tile_n, config.tile_n)), index, lap % 2

        def multiply(_row: Any, _column: Any, turn: Any) -> Any:
            accumulator, index, parity = take_turn(turn)
            drained[index].wait_parity(parity ^ 1)
            mainloop.multiply(ring, scales, accumulator)
            tcgen05.commit_arrive(filled[index], paired)
            return turn + 1

        def store(row: Any, column: Any, turn: Any) -> Any:
            accumulator, index, parity = take_turn(turn)
            filled[index].wait_parity(parity, orders_tensor_core=True)
            for first in range(0, config.tile_n, epilogue.width):
                chunk = accumulator.slice(slice(None), mgpu.ds(first, epilogue.width)).load(tcgen05.LAYOUT)
                if first + epilogue.width == config.tile_n:
                    # The warp has just met, in waiting for its load.
                    drained[index].signal(orders_tensor_core=True, scope=mgpu.ThreadSubset.WARP)
                epilogue.store_chunk(chunk.astype(problem.out_dtype), row, column + first)
            return turn + 1

        warp, zero = mgpu.warp_idx(), mgpu.c(0, np.int32)
        epilogue = Epilogue(ctx, out, mgpu.memref_slice(staging, 0))
        with mgpu.when(warp == _LOAD_WARP):
            scheduler.for_each_tile(lambda row, column, _: mainloop.load(ctx, ring, inputs, row, column))
        with (
            mgpu.when((warp == _MULTIPLY_WARP) & (mgpu.cluster_idx() == 0)),
            mgpu.single_thread(mgpu.ThreadSubset.WARP),
        ):
            scheduler.for_each_tile(multiply, zero)
        with mgpu.when(warp < _LOAD_WARP):
            scheduler.for_each_tile(store, zero)

    scratch = (
        mainloop.ring(),
        mainloop.scales(),
        staging_scratch(problem, config, TILE_M),
        mgpu.TMEM((TILE_M, _ACCUMULATORS * config.tile_n), np.float32, collective=paired),
        mgpu.Barrier(1, _ACCUMULATORS),
        mgpu.ClusterBarrier(("x",), arrival_count=4, num_barriers=_ACCUMULATORS, leader_tracked=True),
    )
    block = (2 * mgpu.WARPGROUP_SIZE, 1, 1)
    return mgpu.as_gpu_kernel(matmul, scheduler.grid, block, operands, result, scratch, cluster=(*config.cluster, 1))
