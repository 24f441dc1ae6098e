"""The Hopper matmul kernel: persistent and warp-specialised.

Each block walks many tiles of the result. Its last warpgroup gives up its registers and lends one warp to issue
TMA loads, which neighbouring blocks share by multicast. The others multiply with wgmma and store the result.
"""

from collections.abc import Callable
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.config import Config, Problem
from mgpu.ops.gemm.epilogue import Epilogue, staging_scratch
from mgpu.ops.gemm.mainloop import Mainloop
from mgpu.ops.gemm.scheduler import BandScheduler

# Registers for the producer's and each consumer's threads, by the number of consumers. One has enough as it is.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


def hopper_matmul(problem: Problem, config: Config, operands: Any, result: Any) -> Callable[..., jax.Array]:
    """Returns the kernel for arrays shaped as `operands` and `result`, whose rows may be padded to 16 bytes."""
    scheduler, mainloop = BandScheduler(problem, config), Mainloop(problem, config)
    registers = _REGISTERS.get(config.consumers)

    def matmul(ctx: mgpu.LaunchContext, a: Any, b: Any, out: Any, scratch: Any) -> None:
        ring, staging = scratch
        warpgroup = mgpu.warpgroup_idx()

        def produce() -> None:
            if registers:
                mgpu.set_max_registers(registers[0], action="decrease")
            with mgpu.when(mgpu.warp_idx() % 4 == 0):
                scheduler.for_each_tile(lambda row, column, _: mainloop.load(ctx, ring, a, b, row, column))

        def consume() -> None:
            if registers:
                mgpu.set_max_registers(registers[1], action="increase")
            epilogue = Epilogue(ctx, out, mgpu.memref_slice(staging, warpgroup))
            first_row = warpgroup * config.rows_per_consumer

            def store_at_once(row: Any, column: Any, _: None) -> None:
                tile = mainloop.multiply(ring, warpgroup).astype(problem.out_dtype)
                for store in epilogue.stores(tile, row + first_row, column):
                    store()

            def store_during_next(row: Any, column: Any, previous: Any) -> Any:
                tile = mainloop.multiply(ring, warpgroup, side_work=epilogue.stores(*previous))
                return tile.astype(problem.out_dtype), row + first_row, column

            if not config.overlap_stores:
                scheduler.for_each_tile(store_at_once)
                return
            # The first tile has none before it, so it is given one that lies past the result's last row.
            shape = (config.rows_per_consumer, config.tile_n)
            nothing = mgpu.FragmentedArray.splat(mgpu.c(0, problem.out_dtype), shape, mgpu.WGMMA_LAYOUT)
            for store in epilogue.stores(*scheduler.for_each_tile(store_during_next, (nothing, problem.m, 0))):
                store()

        mgpu.if_else(warpgroup == config.consumers, produce, consume)

    return mgpu.as_gpu_kernel(
        matmul,
        grid=scheduler.grid,
        block=((config.consumers + 1) * mgpu.WARPGROUP_SIZE, 1, 1),
        cluster=(*config.cluster, 1),
        in_shape=operands,
        out_shape=result,
        smem_scratch_shape=(mainloop.ring(), staging_scratch(problem, config)),
    )
