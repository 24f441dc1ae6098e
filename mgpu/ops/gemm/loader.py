"""The producer's side of the loop along K: operands go from global memory into a ring."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.fragments import zeros
from mgpu.ops.gemm.problem import Route
from mgpu.ops.gemm.scheduler import Scheduler, Tile
from mgpu.ops.warpgroups import SWIZZLE, WARPS, warp_in_group

# Each takes every other step, so that one's loads are in flight while the other stores.
STAGING_WARPGROUPS = 2


def staging_layout(rows: int, depth: int) -> mgpu.TiledLayout:
    """Returns a layout that gives each thread a small block, so that its accesses are wide along either axis."""
    tiles = ((rows, depth), (rows // 4, depth), (rows // 16, depth // 8))
    return mgpu.TiledLayout(mgpu.Tiling(tiles), warp_dims=(-6,), lane_dims=(-4, -3), vector_dim=-1)


@dataclasses.dataclass(frozen=True)
class Feed:
    """One side's buffer: a step of each of the `(..., rows, K)` sources, one below the other."""

    sources: Sequence[mgpu.Prologue]
    route: Route
    rows: int
    depth: int
    # The rows that copies fill, if not all.
    used_rows: int | None = None

    @property
    def swizzle(self) -> int:
        """The buffer's swizzle."""
        return 2 * self._tile_width if self.route is Route.MN_MAJOR else SWIZZLE

    @property
    def _tile_width(self) -> int:
        return math.gcd(self.rows // len(self.sources), self.depth)

    def trimmed(self) -> "Feed":
        """Returns a feed that copies no more rows than there are."""
        rows = mgpu.ceil_div(self.sources[0].shape[-2], 8) * 8
        return dataclasses.replace(self, used_rows=rows) if rows < self.rows else self

    def clear_unused_rows(self, stages: Any) -> None:
        """Zeroes, in every stage, what a trimmed feed leaves alone."""
        if self.used_rows is None:
            return
        shape, dtype = (self.rows - self.used_rows, self.depth), self.sources[0].dtype
        nothing = zeros(shape, dtype=dtype)
        with mgpu.loop(stages.type.shape[0], unroll=False) as stage:
            nothing.store_untiled(mgpu.memref_slice(stages, (stage, slice(self.used_rows, None))))
        mgpu.commit_shared()

    def buffer(self) -> jax.ShapeDtypeStruct:
        """Returns the shared memory for one step."""
        return jax.ShapeDtypeStruct((self.rows, self.depth), self.sources[0].dtype)

    def matrix(self, buffer: Any, first: Any = 0, count: int | None = None) -> Any:
        """Returns some rows of a buffer as a `(rows, K)` operand."""
        part = mgpu.memref_slice(buffer, mgpu.ds(first, count or self.rows))
        if self.route is not Route.MN_MAJOR:
            return part
        # The buffer holds tiles one swizzle wide, each with K down its side.
        width = self._tile_width
        tiles = mgpu.memref_reshape(part, (part.type.shape[0] // width, 1, self.depth, width))
        return mgpu.memref_transpose(tiles, (0, 1, 3, 2))

    def transposed(self, buffer: Any, first: Any = 0, count: int | None = None) -> Any:
        """Returns some rows of a buffer as a `(K, columns)` operand."""
        matrix = self.matrix(buffer, first, count)
        return mgpu.memref_transpose(matrix, (1, 0, 3, 2)[: matrix.type.rank])

    def copy(
        self, ctx: mgpu.LaunchContext, buffer: Any, corner: Sequence[Any], left: Any, blocks: int = 1, **options: Any
    ) -> None:
        """Starts a step's TMA copies, of the rows of that many blocks. They fill what is past the edges with zeros."""
        rows = self.used_rows or self.rows // len(self.sources)
        tiling = mgpu.TileTransform((self._tile_width, self.depth)) if self.route is Route.MN_MAJOR else ()
        for number, source in enumerate(self.sources):
            window = source.window
            assert window is not None
            ref, part = window.ref, window.part(corner, (blocks * rows, self.depth))
            if left is not None:
                # Each position along K starts a window one step deep. A copy that begins before it gets zeros there.
                (size, length), (across, along) = window.shape, window.strides
                ref = mgpu.memref_reinterpret(ref, (length, size, self.depth), (along, across, along))
                part = corner[-1], part[0], mgpu.ds(mgpu.minimum(left - self.depth, 0), self.depth)
            ctx.async_copy(
                src_ref=ref,
                dst_ref=self.matrix(buffer, number * rows, rows),
                gmem_slice=part,
                gmem_transform=tiling,
                swizzle=self.swizzle,
                **options,
            )

    def read(self, corner: Sequence[Any], left: Any) -> list[mgpu.FragmentedArray]:
        """Returns a step of each source, in registers."""
        shape = (self.rows // len(self.sources), self.depth)
        return [source.load(corner, shape, staging_layout(*shape), (left,)) for source in self.sources]

    def write(self, buffer: Any, tiles: Sequence[mgpu.FragmentedArray]) -> None:
        """Stores what `read` returned."""
        for number, tile in enumerate(tiles):
            tile.store_untiled(self.matrix(buffer, number * tile.shape[0], tile.shape[0]), swizzle=SWIZZLE)


@dataclasses.dataclass(frozen=True)
class Loader:
    """Fills a ring with both operands: by one warp if TMA can do it all, and otherwise by whole warpgroups."""

    a: Feed
    b: Feed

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
        collective = ("y", "x")[side]
        (self.a, self.b)[side].copy(ctx, slot.buffers[side], corner, left, barrier=slot.full, collective=collective)
