"""The loop along K: one warp loads operands into a ring, and warpgroups multiply them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.gemm.config import SWIZZLE, TILE_K, Config, Problem


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """Both sides of the pipeline for one tile of the result."""

    problem: Problem
    config: Config

    def ring(self) -> mgpu.Ring:
        """Returns the scratch that the two sides share."""
        config = self.config
        # Stored as (k, n), b's rows are wider than a swizzle, so they are cut into square tiles.
        square_tiles = (1, config.tile_n // TILE_K, TILE_K, TILE_K)
        shapes = (config.tile_m, TILE_K), (config.tile_n, TILE_K) if self.problem.transpose_b else square_tiles
        slot = tuple(jax.ShapeDtypeStruct(shape, self.problem.dtype) for shape in shapes)
        return mgpu.Ring(slot, config.stages, consumers=config.consumers, collective_dims=("x", "y"))

    def load(self, ctx: mgpu.LaunchContext, ring: mgpu.RingRef, a: Any, b: Any, row: Any, column: Any) -> None:
        """Streams a tile's operands. TMA fills what lies past the edges with zeros, so nothing needs a mask."""
        rows, columns = mgpu.ds(row, self.config.tile_m), mgpu.ds(column, self.config.tile_n)
        with mgpu.loop(mgpu.c(self.problem.k, np.int32), step=TILE_K, unroll=False) as k:
            slot, depth = ring.produce(), mgpu.ds(k, TILE_K)
            a_tile, b_tile = slot.buffers
            ctx.async_copy(
                src_ref=a, dst_ref=a_tile, gmem_slice=(rows, depth), swizzle=SWIZZLE, barrier=slot.full, collective="y"
            )
            ctx.async_copy(
                src_ref=b,
                dst_ref=b_tile,
                gmem_slice=(columns, depth) if self.problem.transpose_b else (depth, columns),
                gmem_transform=() if self.problem.transpose_b else mgpu.TileTransform((TILE_K, TILE_K)),
                swizzle=SWIZZLE,
                barrier=slot.full,
                collective="x",
            )

    def multiply(
        self, ring: mgpu.RingRef, consumer: Any, side_work: Sequence[Callable[[], None]] = ()
    ) -> mgpu.FragmentedArray:
        """Returns this warpgroup's rows of a tile. Each early step hides one piece of `side_work`."""
        rows, steps = self.config.rows_per_consumer, self.problem.k_steps

        def step(acc: mgpu.WGMMAAccumulator, is_first: bool = False) -> mgpu.WGMMAAccumulator:
            a_tile, b_tile = ring.consume().buffers
            a_tile = mgpu.memref_slice(a_tile, mgpu.ds(consumer * rows, rows))
            b_tile = mgpu.memref_transpose(b_tile, (1, 0)) if self.problem.transpose_b else b_tile
            acc = mgpu.wgmma(acc, a_tile, b_tile, swizzle=SWIZZLE, accumulate=not is_first)
            mgpu.wgmma_commit()
            if not is_first:
                # This step stays in flight, so the tensor cores never idle. The one before is done with its slot.
                mgpu.wgmma_wait(1)
                ring.release(after_wgmma=True)
            return acc

        first = step(mgpu.WGMMAAccumulator.zero(rows, self.config.tile_n), is_first=True)
        shadowed, left_over = side_work[: steps - 1], side_work[steps - 1 :]

        # Branching to the side work, where unrolling would repeat the step, nearly halves the time to compile.
        @mgpu.fori(mgpu.c(steps - 1, np.int32), first, unroll=False)
        def later_steps(i: Any, acc: mgpu.WGMMAAccumulator) -> mgpu.WGMMAAccumulator:
            acc = step(acc)
            with mgpu.when(i < len(shadowed)):
                for number, work in enumerate(shadowed):
                    with mgpu.when(i == number):
                        work()
            return acc

        for work in left_over:
            work()
        mgpu.wgmma_wait(0)
        ring.release(after_wgmma=True)
        return later_steps.result.value
