"""The order in which blocks take tiles of queries or of keys."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import mgpu
from mgpu.ops.flash.problem import Problem

# What the blocks that run together may read between them, and still find in the L2 cache.
_CACHED_BYTES = 32 << 20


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
