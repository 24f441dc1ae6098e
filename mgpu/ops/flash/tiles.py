"""Moving tiles of (batch, positions, heads, head_size) arrays, and the order in which blocks take them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu import FragmentedArray
from mgpu.ops.flash.problem import Problem
from mgpu.ops.warpgroups import SWIZZLE, WGMMA_ROWS

SWIZZLE_ELEMENTS = 64
# What the blocks that run together may read between them, and still find in the L2 cache.
_CACHED_BYTES = 32 << 20


def shared_tile(rows: int, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
    """Returns shared memory for a matrix, cut into runs of columns that are one swizzle wide."""
    return jax.ShapeDtypeStruct(mgpu.tile_shape((rows, columns), (rows, SWIZZLE_ELEMENTS)), dtype)


def part_of(tile: Any, rows: Any = slice(None), runs: Any = slice(None)) -> Any:
    """Returns some rows of a shared tile, or some of its runs of columns."""
    return mgpu.memref_slice(tile, (slice(None), runs, rows))


def transposed(tile: Any) -> Any:
    """Returns a shared tile's transpose, as a view."""
    return mgpu.memref_transpose(tile, (1, 0, 3, 2))


def start_product(a: Any, b: Any, onto: mgpu.WGMMAAccumulator | None = None) -> mgpu.WGMMAAccumulator:
    """Starts `a @ b`, or `onto + a @ b`, as one group for `wgmma_wait`. `a` has 64 rows, and `b` is a shared tile."""
    _, runs, _, width = b.type.shape
    total = mgpu.wgmma(onto or mgpu.WGMMAAccumulator.zero(WGMMA_ROWS, runs * width), a, b, accumulate=onto is not None)
    mgpu.wgmma_commit()
    return total


def load_tile(ctx: mgpu.LaunchContext, array: Any, corner: Any, tile: Any, barrier: Any) -> None:
    """Starts loading the tile at (example, position, head). Positions past the end come as zeros."""
    (example, position, head), rows = corner, tile.type.shape[2]
    ctx.async_copy(
        src_ref=array,
        dst_ref=tile,
        gmem_slice=(example, mgpu.ds(position, rows), head),
        gmem_transform=mgpu.TileTransform((rows, SWIZZLE_ELEMENTS)),
        swizzle=SWIZZLE,
        barrier=barrier,
    )


def _rows_at(array: Any, corner: Any, count: int, layout: Any) -> tuple[Any, dict[str, Any]]:
    example, position, head, *columns = corner
    rows = FragmentedArray.broadcasted_iota(np.int32, (count,), 0, layout) + position
    view = mgpu.memref_slice(array, (example, slice(None), head, *columns))
    return view, {"rows": rows, "mask": rows < array.type.shape[1]}


def load_rows(array: Any, corner: Any, count: int, layout: Any) -> FragmentedArray:
    """Loads a matrix, or a vector, from (example, position, head) on. Positions past the end come as zeros."""
    view, where = _rows_at(array, corner, count, layout if array.type.rank == 3 else layout.reduce((1,)))
    return FragmentedArray.load_untiled(view, layout=layout, **where)


def store_rows(values: FragmentedArray, array: Any, corner: Any) -> None:
    """Stores a matrix, or a vector, from (example, position, head) on. Positions past the end are left out."""
    values = values.astype(array.type.element_type)
    if values.layout == mgpu.WGMMA_LAYOUT:
        # A few shuffles make each thread's stores 16 bytes wide.
        values = values.to_layout(mgpu.WGMMA_LAYOUT_UPCAST_4X)
    layout = values.layout if len(values.shape) == 1 else values.layout.reduce((1,))
    view, where = _rows_at(array, corner, values.shape[0], layout)
    values.store_untiled(view, **where)


@dataclasses.dataclass(frozen=True)
class TileOrder:
    """Numbers the `tiles` of each of `heads` in a batch.

    Under a causal mask tiles differ in length. Heads then go in sections that fit the L2 cache, in which tiles
    grow and shrink by turns. So tiles with close numbers have close lengths, and the last are the shortest.
    """

    problem: Problem
    heads: int
    tiles: int
    bytes_per_head: int
    last_is_longest: bool

    @classmethod
    def of_queries(cls, problem: Problem, size: int) -> "TileOrder":
        """Returns the order of tiles of `size` queries, each of which reads keys and values."""
        read = mgpu.ceil_div(4 * problem.keys * problem.head_size, problem.group)
        return cls(problem, problem.heads, mgpu.ceil_div(problem.queries, size), read, problem.before is None)

    @classmethod
    def of_keys(cls, problem: Problem, size: int) -> "TileOrder":
        """Returns the order of tiles of `size` keys, each of which visits queries and two gradients, one in f32."""
        visited = 8 * problem.queries * problem.head_size * problem.group
        return cls(problem, problem.kv_heads, mgpu.ceil_div(problem.keys, size), visited, problem.after is None)

    @property
    def count(self) -> int:
        """The tiles in all."""
        return self.problem.batch * self.heads * self.tiles

    @property
    def _section(self) -> int:
        is_triangle = (self.problem.before is None) != (self.problem.after is None)
        return max(1, _CACHED_BYTES // self.bytes_per_head) if is_triangle else 1

    def locate(self, number: Any) -> tuple[Any, Any, Any]:
        """Returns the example, the tile and the head that have this number."""
        all_heads = self.problem.batch * self.heads
        size = min(self._section, all_heads)
        section, inside = divmod(number, size * self.tiles)
        tile, head = divmod(inside, mgpu.minimum(all_heads - section * size, size) if all_heads % size else size)
        example, head = divmod(section * size + head, self.heads)
        is_shrinking = (mgpu.ceil_div(all_heads, size) - section) % 2 == 1
        is_reversed = is_shrinking if self.last_is_longest else ~is_shrinking
        return example, mgpu.select(is_reversed, self.tiles - 1 - tile, tile), head

    def for_each(self, worker: Any, workers: int, work: Callable[[Any, Any, Any], None]) -> None:
        """Runs `work` on one worker's tiles. They are dealt back and forth, which evens out their lengths."""
        with mgpu.loop(mgpu.c(mgpu.ceil_div(self.count, workers), np.int32), unroll=False) as lap:
            number = lap * workers + mgpu.select(lap % 2 == 0, worker, workers - 1 - worker)
            with mgpu.when(number < self.count):
                work(*self.locate(number))
