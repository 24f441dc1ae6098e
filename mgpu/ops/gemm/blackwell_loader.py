"""Loading for Blackwell's pairs of blocks, in which each block holds its own rows of `a` and half of those of `b`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.loader import Loader
from mgpu.ops.gemm.scales import BLOCK_ROWS, BLOCK_SCALES, BLOCK_SHAPE


@dataclasses.dataclass(frozen=True)
class BlackwellLoader(Loader):
    """Both blocks of a pair count their bytes on the barrier of the first, which multiplies."""

    blocks: int = 1
    # Scales in blocks that go with each step, and how many a row has in one step.
    scales: Sequence[mgpu.Prologue] = ()
    scales_per_step: int = 0

    def scale_buffers(self) -> list[jax.ShapeDtypeStruct]:
        """Returns the shared memory for one step's scales."""
        shape = (1, self.scales_per_step // BLOCK_SCALES, *BLOCK_SHAPE)
        return [jax.ShapeDtypeStruct(shape, scales.dtype) for scales in self.scales]

    def copy(self, ctx: mgpu.LaunchContext, slot: mgpu.Slot, side: int, corner: Sequence[Any], left: Any) -> None:
        """Starts one side's TMA copies."""
        *batch, row, k = corner
        feed, halves = (self.a, self.b)[side], mgpu.CopyPartition.PARTITIONED(0)
        row -= mgpu.block_idx("x") % self.blocks * feed.rows if side == 0 else 0

        def options(partition: Any) -> dict[str, Any]:
            return {"barrier": slot.full} | (
                {"collective": "x", "leader_tracked": partition} if self.blocks > 1 else {}
            )

        feed.copy(ctx, slot.buffers[side], (*batch, row, k), left, self.blocks, **options(halves))
        if self.scales:
            count, window = self.scales_per_step // BLOCK_SCALES, self.scales[side].window
            assert window is not None
            part = mgpu.ds(row // BLOCK_ROWS, (self.blocks, 1)[side]), mgpu.ds(k // feed.depth * count, count)
            partition = (halves, mgpu.CopyPartition.REPLICATED)[side]
            ctx.async_copy(src_ref=window.ref, dst_ref=slot.buffers[2 + side], gmem_slice=part, **options(partition))
