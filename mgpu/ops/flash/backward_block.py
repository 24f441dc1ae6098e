"""What a block of the backward pass holds, and the pieces of work that its schedules put in order."""

from typing import Any, NamedTuple

import mgpu
from mgpu import FragmentedArray, WGMMAAccumulator
from mgpu.ops.flash.backward_arrays import QueryBlocks
from mgpu.ops.flash.band import Band
from mgpu.ops.flash.tiles import part_of, start_product, store_rows, transposed
from mgpu.ops.warpgroups import SWIZZLE, WGMMA_ROWS, warp_in_group

CONSUMERS = 2
_WARP = mgpu.ThreadSubset.WARP


class Scratch(NamedTuple):
    """A block's shared memory."""

    keys: Any
    values: Any
    loaded: Any
    # Rings: of queries with their outputs' gradients and statistics, and of what the warpgroups hand each other.
    queries: Any
    d_scores: Any
    weights: Any
    # The way of the queries' gradient to TMA. Without it, threads add their own values to the sums.
    staging: Any


def publish(slot: Any) -> None:
    """Says that this warp has stored its part of a ring's slot."""
    slot.full.arrive(predicate=mgpu.single_thread_predicate(_WARP))


class Block:
    """The keys from `corner` on, which `steps` blocks of queries see. A `part` is 64 of them."""

    def __init__(self, ctx: Any, blocks: QueryBlocks, scratch: Scratch, sums: Any, corner: Any, band: Band) -> None:
        self.problem, self.blocks, self.scratch = blocks.problem, blocks, scratch
        self._ctx, self._sums, self._corner, self._band = ctx, sums, corner, band
        first, count = band.blocks(corner[1], scratch.keys.type.shape[2], blocks.size)
        self._first, self.steps = mgpu.minimum(first, blocks.grid[2] - 1), count * self.problem.group

    def place(self, step: Any) -> tuple[Any, Any, Any]:
        """Returns a step's example, head and block of queries."""
        (example, _, kv_head), (number, head) = self._corner, divmod(step, self.problem.group)
        return example, kv_head * self.problem.group + head, self._first + number

    def _for_each_key(self, statistics: Any, which: int) -> FragmentedArray:
        row = FragmentedArray.load_untiled(mgpu.memref_slice(statistics, which), layout=mgpu.WGMMA_COL_LAYOUT)
        return row.broadcast_in_dim((WGMMA_ROWS, self.blocks.size), (1,), mgpu.WGMMA_LAYOUT)

    def weights(self, scores: FragmentedArray, statistics: Any, step: Any, part: Any) -> FragmentedArray:
        """Returns the softmax's weights, from the log-sum-exp that the forward pass saved."""
        corner = self._corner[1] + part * WGMMA_ROWS, self.place(step)[2] * self.blocks.size
        visible = self._band.masked(self.problem.oriented(scores), *corner)
        weights = visible.fma(self.problem.exponent_scale, -self._for_each_key(statistics, 0)).exp2(approx=True)
        # Otherwise LLVM would move the exponentials past the next wait.
        return mgpu.optimization_barrier(weights)

    def d_scores(self, weights: FragmentedArray, d_weights: FragmentedArray, statistics: Any) -> FragmentedArray:
        """Returns the gradient of the scaled scores, in the operands' type."""
        return (weights * (d_weights - self._for_each_key(statistics, 1))).astype(self.problem.dtype)

    def share(self, d_scores: FragmentedArray, part: Any) -> None:
        """Hands the scores' gradient to both warpgroups, each of which needs it for all the block's keys."""
        slot = self.scratch.d_scores.produce()
        d_scores.transpose().store_tiled(part_of(slot.buffers, runs=mgpu.ds(part, 1)), SWIZZLE)
        mgpu.commit_shared(_WARP)
        publish(slot)

    def start_piece(self, d_scores: Any, piece: Any) -> WGMMAAccumulator:
        """Starts the product that gives a piece of the queries' gradient, from what was shared."""
        run, query = self.blocks.corner(piece)
        keys = part_of(self.scratch.keys, runs=mgpu.ds(run, 1))
        return start_product(transposed(keys), transposed(part_of(d_scores, mgpu.ds(query, self.blocks.piece_queries))))

    def add_piece(self, d_queries: WGMMAAccumulator, step: Any, piece: Any) -> None:
        """Adds a finished piece to the sums."""
        stored = self.blocks.in_register_order(d_queries.value)
        if self.scratch.staging is None:
            stored.store_untiled(mgpu.memref_slice(self._sums, (*self.place(step), piece)), atomic="add")
            return
        staging, warp = mgpu.memref_slice(self.scratch.staging, mgpu.warpgroup_idx()), warp_in_group()
        self._ctx.await_async_copy(0, await_read_only=True, scope=_WARP)
        stored.store_untiled(staging)
        mgpu.commit_shared(_WARP)
        self._ctx.async_copy(
            src_ref=mgpu.memref_slice(staging, warp),
            dst_ref=self._sums,
            gmem_slice=(*self.place(step), piece, warp),
            reduction_op="add",
            predicate=mgpu.single_thread_predicate(_WARP),
            oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS,
        )

    def store(self, gradient: FragmentedArray, array: Any, part: Any) -> None:
        """Stores the gradient of some keys or values."""
        example, first, head = self._corner
        store_rows(gradient, array, (example, first + part * WGMMA_ROWS, head))
