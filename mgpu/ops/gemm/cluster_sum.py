"""Adding up the partial products of a cluster's blocks, in an order that never changes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.gemm.problem import WGMMA_ROWS, Config, Problem

# Keeps the rows of an accumulator's fragments in different banks.
ROW_PADDING = 8
_WARPS = 4
_WARP_ROWS = WGMMA_ROWS // _WARPS

_Parts = Sequence[mgpu.FragmentedArray]


@dataclasses.dataclass(frozen=True)
class ClusterSum:
    """Each block along x owns some columns, and is sent every block's share of them. It serves one tile.

    Each warp sends and receives for itself. A share is written to local shared memory and goes as one bulk copy, which
    is faster than remote stores.
    """

    blocks: int
    warpgroups: int
    # A warpgroup has this many accumulators, of 64 rows and these columns.
    parts: int
    columns: int

    @classmethod
    def of(cls, problem: Problem, config: Config) -> "ClusterSum":
        """Returns the sum for a matmul's tile."""
        return cls(config.splits, config.consumers, problem.products, config.tile_n // problem.products)

    @property
    def _owners(self) -> int:
        return max(count for count in range(1, self.blocks + 1) if self.columns % (8 * count) == 0)

    def _box(self, shares: int) -> jax.ShapeDtypeStruct:
        share = (self.parts, _WARP_ROWS, self.columns // self._owners + ROW_PADDING)
        return jax.ShapeDtypeStruct((self.warpgroups, shares, _WARPS, *share), np.float32)

    def inbox(self) -> jax.ShapeDtypeStruct:
        """Returns the shared memory that receives the shares."""
        return self._box(self.blocks)

    def scratch(self, ring: mgpu.Ring) -> Any:
        """Returns all the scratch, with that of the ring, whose memory the outgoing shares take over."""
        barriers = mgpu.Barrier(1, self.warpgroups * _WARPS), mgpu.CtaBarrier(self.warpgroups * mgpu.WARPGROUP_SIZE)
        return mgpu.Union([ring, self._box(self._owners)]), self.inbox(), *barriers

    @staticmethod
    def unpack(scratch: Any) -> tuple[mgpu.RingRef, Any]:
        """Returns the ring, and the scratch that `finish` takes."""
        (ring, outbox), *rest = scratch
        return ring, (outbox, *rest)

    def finish(
        self,
        ctx: mgpu.LaunchContext,
        scratch: Any,
        warpgroup: Any,
        parts: _Parts,
        use: Callable[[_Parts, Any], None],
        rows: Any = WGMMA_ROWS,
    ) -> None:
        """Calls `use(totals, first column)` for this block's columns, in the warps that hold the first `rows`."""
        outbox, inbox, barriers, done_with_ring = scratch
        rank, warp, width = mgpu.block_idx("x") % self.blocks, mgpu.warp_idx() % _WARPS, self.columns // self._owners
        received, is_needed = barriers[warpgroup * _WARPS + warp], warp * _WARP_ROWS < rows

        def tiled(box: Any, share: Any, part: int) -> Any:
            ref = mgpu.memref_slice(box, (warpgroup, share, slice(None), mgpu.ds(part, 1)))
            return mgpu.memref_slice(ref, (..., slice(0, width)))

        def writer(owner: int, box: Any) -> Callable[[], None]:
            def write() -> None:
                for number, part in enumerate(parts):
                    share = part[:, owner * width : (owner + 1) * width].bitcast(np.float32)
                    share.store_tiled(tiled(box, owner, number), None, optimized=False)

            return write

        def total(number: int) -> mgpu.FragmentedArray:
            refs, model = (tiled(inbox, block, number) for block in range(self.blocks)), parts[number]
            shares = (mgpu.FragmentedArray.load_tiled(ref, None, optimized=False) for ref in refs)
            typed = (share.bitcast(model.mlir_dtype, output_is_signed=model.is_signed) for share in shares)
            return functools.reduce(operator.add, typed)

        done_with_ring.arrive_and_wait()
        with mgpu.when(is_needed):
            for owner in range(self._owners):
                # A block's share for itself needs no copy.
                mgpu.if_else(rank == owner, writer(owner, inbox), writer(owner, outbox))
            mgpu.commit_shared(mgpu.ThreadSubset.WARP)
            owner = mgpu.lane_idx() % self._owners
            source, target = (mgpu.memref_slice(x, (warpgroup, i, warp)) for x, i in ((outbox, owner), (inbox, rank)))
            is_sender = (mgpu.lane_idx() < self._owners) & (owner != rank)
            ctx.async_copy_to_block(src_ref=source, dst_ref=target, barrier=received, rank=owner, predicate=is_sender)
        with mgpu.when(is_needed & (rank < self._owners)):
            size = 4 * (self.blocks - 1) * math.prod(inbox.type.shape[3:])
            received.arrive_expect_tx(size, mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP))
            received.wait_parity(0)
            use([total(number) for number in range(self.parts)], rank * width)
