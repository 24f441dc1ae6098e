"""Hopper's loop along K, in which the tensor cores keep the whole sum."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import mgpu
from mgpu.ops.gemm.config import Config
from mgpu.ops.gemm.loader import Loader
from mgpu.ops.gemm.scheduler import Tile

_Work = Sequence[Callable[[], None]]


def accumulator_dtype(dtype: np.dtype[Any]) -> Any:
    """Returns the type in which the tensor cores sum products."""
    return np.int32 if np.issubdtype(dtype, np.integer) else np.float32


@dataclasses.dataclass(frozen=True)
class Mainloop:
    """A consumer's side of the pipeline."""

    loader: Loader
    config: Config

    def multiply(
        self, ring: mgpu.RingRef, consumer: Any, tile: Tile, side_work: _Work = (), is_chained: bool = False
    ) -> mgpu.FragmentedArray:
        """Returns this warpgroup's rows of a tile. Early steps hide `side_work`, whose pieces may be chained."""
        rows, a, b = self.config.rows_per_consumer, self.loader.a, self.loader.b

        def step(acc: mgpu.WGMMAAccumulator, is_first: bool = False) -> mgpu.WGMMAAccumulator:
            a_buffer, b_buffer = ring.consume().buffers
            operands = a.matrix(a_buffer, consumer * rows, rows), b.transposed(b_buffer)
            acc = mgpu.wgmma(acc, *operands, swizzle=b.swizzle, a_swizzle=a.swizzle, accumulate=not is_first)
            mgpu.wgmma_commit()
            if not is_first:
                # This step stays in flight, so the tensor cores never idle. The one before is done with its slot.
                mgpu.wgmma_wait(1)
                ring.release(after_wgmma=True)
            return acc

        acc = mgpu.WGMMAAccumulator.zero(rows, self.config.tile_n, accumulator_dtype(a.sources[0].dtype))
        # A chain hands registers from piece to piece, so the steps that hide it are unrolled.
        chain, pieces = (side_work, ()) if is_chained else ((), side_work)
        unrolled = min(tile.steps, len(chain)) if chain else 1
        for number in range(unrolled):
            acc = step(acc, is_first=number == 0)
            for work in chain[number * len(chain) // unrolled : (number + 1) * len(chain) // unrolled]:
                work()
        later = tile.steps - unrolled
        shadowed, left_over = (pieces[:later], pieces[later:]) if pieces else ((), ())

        # Branching to the other side work, where unrolling would repeat the step, nearly halves the time to compile.
        @mgpu.fori(later, acc, start=mgpu.c(0, np.int32), unroll=False)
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
