"""The producer's side of the loop along K: operands go from global memory into a ring."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import mgpu
from mgpu.ops.gemm.feed import Feed
from mgpu.ops.gemm.problem import Route
from mgpu.ops.gemm.scheduler import Scheduler, Tile
from mgpu.ops.warpgroups import WARPS, warp_in_group

# Each takes every other step, so that one's loads are in flight while the other stores.
STAGING_WARPGROUPS = 2


@dataclasses.dataclass(frozen=True)
class Loader:
    """Fills a ring with both operands: by one warp if TMA can do it all, and otherwise by whole warpgroups."""

    a: Feed
    b: Feed
    cluster: tuple[int, int] = (1, 1)
    is_ragged: bool = False

    @property
    def _staged(self) -> list[int]:
        return [side for side, feed in enumerate((self.a, self.b)) if feed.route is Route.STAGED]

    @property
    def warpgroups(self) -> int:
        """How many warpgroups must call `run`."""
        return STAGING_WARPGROUPS if self._staged else 1

    def ring(self, stages: int, extra: Sequence[Any] = (), **options: Any) -> mgpu.Ring:
        """Returns the scratch that the producer shares with the consumers, with `extra` arrays in each slot."""
        copies = sum(len(feed.sources) for feed in (self.a, self.b) if feed.route is not Route.STAGED)
        arrivals = copies + len(extra) + (WARPS if self._staged else 0)
        return mgpu.Ring((self.a.buffer(), self.b.buffer(), *extra), stages, arrivals=arrivals, **options)

    def run(self, ctx: mgpu.LaunchContext, ring: mgpu.RingRef, scheduler: Scheduler, position: Any) -> None:
        """Streams every tile's operands. `position` numbers the calling warpgroup."""
        count = self.warpgroups
        own = ring.interleaved(count, position) if count > 1 else ring

        def load(tile: Tile, first: Any) -> Any:
            with mgpu.loop(tile.steps, start=first, step=count, unroll=False) as step:
                self._step(ctx, own, tile, step * self.a.depth)
            return (first - tile.steps) % count

        with mgpu.when(bool(self._staged) or warp_in_group() == 0):
            scheduler.for_each_tile(load, position if count > 1 else mgpu.c(0, np.int32))

    def _step(self, ctx: mgpu.LaunchContext, ring: mgpu.RingRef, tile: Tile, k: Any) -> None:
        feeds, corners = (self.a, self.b), [(*corner[:-1], corner[-1] + k) for corner in (tile.a, tile.b)]
        left = None if tile.depth is None else tile.depth - k
        # The first loads into registers need not wait for a free slot.
        early = {side: feeds[side].read(corners[side], left) for side in self._staged[:1]}
        slot = ring.produce()
        for side in (side for side in (0, 1) if side not in self._staged):
            self.copy(ctx, slot, side, corners[side], left)
        for side in self._staged:
            feeds[side].write(slot.buffers[side], early.get(side) or feeds[side].read(corners[side], left))
        if self._staged:
            mgpu.commit_shared(mgpu.ThreadSubset.WARP)
            slot.full.arrive(predicate=mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP))

    def copy(self, ctx: mgpu.LaunchContext, slot: mgpu.Slot, side: int, corner: Sequence[Any], left: Any) -> None:
        """Starts one side's TMA copies. The blocks that need the same tile share it by multicast."""
        feed, buffer = (self.a, self.b)[side], slot.buffers[side]
        options: dict[str, Any] = {"barrier": slot.full, "collective": ("y", "x")[side]}
        if self.is_ragged:  # Rows of no group are zeros, from past the edge.
            feed.copy(ctx, buffer, corner, left, **options)
        else:
            feed.copy_inside(ctx, buffer, corner, self.cluster[1 - side], **options)
