"""The order in which a persistent grid walks the result's tiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import mgpu
from mgpu.ops.gemm.config import Config
from mgpu.ops.gemm.problem import Problem


class Tile(NamedTuple):
    """One block's piece of work: its corners in `a`, `b` and the result, and its steps along K."""

    a: tuple[Any, ...]
    b: tuple[Any, ...]
    out: tuple[Any, ...]
    steps: Any
    # In a ragged product, how much of M or of K, from the corner on, belongs to the group.
    rows: Any = None
    depth: Any = None


class Scheduler(Protocol):
    """Deals out tiles. Every role of a block walks the same ones."""

    def for_each_tile(self, body: Callable[[Tile, Any], Any], carry: Any = None) -> Any:
        """Runs `carry = body(tile, carry)` for each of this block's tiles."""


def unravel(number: Any, shape: Sequence[int]) -> list[Any]:
    """Returns the index of the element of that number, in row-major order."""
    index: list[Any] = []
    for size in reversed(shape):
        number, position = divmod(number, size)
        index.insert(0, position)
    return index


def along_bands(number: Any, along_m: Any, along_n: int, band_height: int) -> tuple[Any, Any]:
    """Returns the row and column of a tile, on a walk along bands that run left and right alternately.

    The tiles in flight then form a compact patch, whose rows of `a` and of `b` stay in the L2 cache.
    """
    band, within = divmod(number, band_height * along_n)
    is_even = isinstance(along_m, int) and along_m % band_height == 0
    column, row = divmod(within, band_height if is_even else mgpu.minimum(band_height, along_m - band * band_height))
    return row + band * band_height, mgpu.select(band % 2 == 0, column, along_n - 1 - column)


@dataclasses.dataclass(frozen=True)
class BandScheduler:
    """Deals tiles to clusters in turn, one matrix after another.

    At the edges a tile may lie wholly outside the result. Its block must still take part, for its peers' sake.
    """

    problem: Problem
    config: Config

    def for_each_tile(self, body: Callable[[Tile, Any], Any], carry: Any = None) -> Any:
        """Runs `carry = body(tile, carry)` for each of this block's tiles."""
        config = self.config
        first, tiles = config.position()[0], config.tiles(self.problem)
        if tiles == config.clusters:
            return body(self.tile(first), carry)

        @mgpu.fori(tiles, [carry], start=first, step=config.clusters, unroll=False)
        def walk(number: Any, carried: Any) -> Any:
            return [body(self.tile(number), carried[0])]

        return walk.result

    def tile(self, number: Any) -> Tile:
        """Returns this block's part of a cluster's tile."""
        problem, config = self.problem, self.config
        along_m, along_n = config.tile_counts(problem)
        matrix, number = divmod(number, along_m * along_n) if problem.batch else (0, number)
        batch = unravel(matrix, problem.batch)
        row, column = along_bands(number, along_m, along_n, config.band)
        _, split, place = config.position()
        row = (row * config.cluster[0] + place) * config.tile_m
        column = (column * config.cluster[1] + mgpu.block_idx("y")) * (config.tile_n // problem.products)
        steps = config.steps(problem)
        k = split * (steps * problem.tile_k) if config.splits > 1 else 0
        return Tile((*batch, row, k), (*batch, column, k), (*batch, row, column), steps)
