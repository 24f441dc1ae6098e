"""Hopper's loop along K for fp8, in which each step's product is scaled and added to an f32 total.

The tensor cores keep only about 14 bits of an fp8 sum. One warpgroup adds while the other multiplies.
"""

import dataclasses
import itertools
from typing import Any

import numpy as np

import mgpu
from mgpu.ops.fragments import joined, zeros
from mgpu.ops.gemm.block_scales import BlockScales, add_scaled
from mgpu.ops.gemm.config import Config
from mgpu.ops.gemm.loader import Loader
from mgpu.ops.gemm.problem import SCALE_BLOCK
from mgpu.ops.gemm.scheduler import Tile
from mgpu.ops.warpgroups import SWIZZLE, WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class PromotingMainloop:
    """A consumer's side of the pipeline. It works in pieces, as a second whole accumulator would not fit."""

    loader: Loader
    config: Config
    scales: BlockScales

    def multiply(self, ring: mgpu.RingRef, consumer: Any, tile: Tile) -> mgpu.FragmentedArray:
        """Returns this warpgroup's rows of a tile."""
        config, layout = self.config, mgpu.WGMMA_LAYOUT
        shape = (WGMMA_ROWS, min(config.tile_n, SCALE_BLOCK))
        rows = [consumer * config.rows_per_consumer + i for i in range(0, config.rows_per_consumer, shape[0])]
        columns = range(0, config.tile_n, shape[1])
        pieces = list(itertools.product(range(len(rows)), range(len(columns))))

        def load_scales(step: Any) -> list[list[Any]]:
            return [
                [self.scales.load(tile, step, side, first, shape[side], layout) for first in starts]
                for side, starts in enumerate((rows, columns))
            ]

        start = [zeros(shape, layout)] * len(pieces), mgpu.WGMMAAccumulator.zero(*shape), load_scales(0)

        @mgpu.fori(tile.steps, start, start=mgpu.c(0, np.int32), unroll=False)
        def steps(step: Any, carry: Any) -> Any:
            (*totals,), part, (a_scales, b_scales) = carry
            # Loaded a step early, they have arrived by the time that they are needed.
            next_scales = load_scales(step + 1)
            a, b = ring.consume().buffers
            for number, (i, j) in enumerate(pieces):
                operands = self.loader.a.matrix(a, rows[i], shape[0]), self.loader.b.transposed(b, columns[j], shape[1])
                part = mgpu.wgmma(part, *operands, swizzle=SWIZZLE, accumulate=False)
                mgpu.wgmma_commit()
                mgpu.wgmma_wait(0)
                if number == len(pieces) - 1:
                    ring.release(after_wgmma=True)
                total = add_scaled(totals[number], part.value, a_scales[i], b_scales[j])
                totals[number] = mgpu.optimization_barrier(total)
            return totals, part, next_scales

        return joined(steps.results[0], len(columns))
