"""The order in which a persistent grid walks the result's tiles."""

import dataclasses
from collections.abc import Callable
from typing import Any

import mgpu
from mgpu.ops.gemm.config import Config, Problem


@dataclasses.dataclass(frozen=True)
class BandScheduler:
    """Deals tiles to clusters in turn, along bands a few tiles high that run left and right alternately.

    The tiles in flight then form a compact patch, whose rows of `a` and columns of `b` stay in the L2 cache.
    """

    problem: Problem
    config: Config

    @property
    def grid(self) -> tuple[int, int, int]:
        """The launch grid: clusters lie side by side along x."""
        return self.config.clusters * self.config.cluster[0], self.config.cluster[1], 1

    def for_each_tile(self, body: Callable[[Any, Any, Any], Any], carry: Any = None) -> Any:
        """Runs `carry = body(row, column, carry)` at the corner of each of this block's tiles.

        At the edges a tile may lie wholly outside the result. Its block must still take part, for its peers' sake.
        """
        along_m, along_n = self.config.tile_counts(self.problem)
        first = mgpu.block_idx("x") // self.config.cluster[0]

        @mgpu.fori(along_m * along_n, carry, start=first, step=self.config.clusters, unroll=False)
        def tiles(number: Any, carry: Any) -> Any:
            return body(*self._corner(number), carry)

        return tiles.results if isinstance(carry, tuple) else tiles.result

    def _corner(self, number: Any) -> tuple[Any, Any]:
        config = self.config
        along_m, along_n = config.tile_counts(self.problem)
        band, within = divmod(number, config.band * along_n)
        column, row = divmod(within, config.band)
        if last_height := along_m % config.band:
            is_last = band == along_m // config.band
            column = mgpu.select(is_last, within // last_height, column)
            row = mgpu.select(is_last, within % last_height, row)
        row += band * config.band
        column = mgpu.select(band % 2 == 0, column, along_n - 1 - column)
        row = row * config.cluster[0] + mgpu.block_idx("x") % config.cluster[0]
        column = column * config.cluster[1] + mgpu.block_idx("y")
        return row * config.tile_m, column * config.tile_n
