"""The matmul for every target, on `mgpu.gemm`: each block is one warpgroup, which both loads and multiplies."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import mgpu
from mgpu.layouts import Axis, Digit, Layout
from mgpu.ops.gemm.block_scales import add_scaled
from mgpu.ops.gemm.job import Job
from mgpu.ops.gemm.loader import staging_layout
from mgpu.ops.gemm.problem import Config, Problem
from mgpu.ops.gemm.scheduler import Tile

_SIDES = (128, 64, 32)
_ACCUMULATOR_BYTES = 64 << 10  # Half of a warpgroup's registers.
# Two blocks share a multiprocessor, so that one multiplies while the other waits at a barrier.
_BLOCKS = 2
_RESERVED_BYTES = 1024
# What loading a row or a column of a tile costs, in elements of the result.
_EDGE_COST = 48
_BAND = 8


def _depth(problem: Problem) -> int:
    """Returns the step along K: 64 bytes, or the run that is summed apart, and shares a scale."""
    return problem.tile_k if problem.promotes else max(16, problem.tile_k // 2)


def portable_configs(problem: Problem, target: Any) -> list[Config]:
    """Returns the tiles that fit, from the fastest, with as many stages as the target's shared memory holds."""
    total_bytes = max(4, problem.dtype.itemsize) * (1 + problem.promotes)

    def cost(config: Config) -> int:
        area, edges = config.tile_m * config.tile_n, config.tile_m + config.tile_n
        return int(mgpu.ceil_div(config.tiles(problem), target.multiprocessors)) * (area + _EDGE_COST * edges)

    tiles = [(m, n * problem.products) for m, n in itertools.product(_SIDES, _SIDES)]
    configs = (Config(m, n, 1) for m, n in tiles if m * n * total_bytes <= _ACCUMULATOR_BYTES)
    return [_filled(config, problem, target) for config in sorted(configs, key=cost)]


def _filled(config: Config, problem: Problem, target: Any) -> Config:
    stage = (config.tile_m * problem.products + config.tile_n) * _depth(problem) * problem.dtype.itemsize
    fitting = (target.shared_memory_bytes // _BLOCKS - _RESERVED_BYTES) // stage
    # Without cp.async a step waits in registers, and two buffers are all that it can use.
    stages = min(fitting, mgpu.ceil_div(problem.k, _depth(problem)) + 1) if "cp.async" in target.features else 2
    blocks = _BLOCKS * target.multiprocessors if problem.groups and not problem.batch else config.tiles(problem)
    return dataclasses.replace(config, stages=max(2, stages), clusters=blocks, band=_BAND)


@dataclasses.dataclass(frozen=True)
class _Feed:
    """One `(..., rows, K)` operand's way into shared memory, for tiles of `shape`."""

    source: mgpu.Prologue
    shape: tuple[int, int]

    def _is_aligned_along(self, axis: int) -> bool:
        return self.source.window is not None and self.source.window.suits_tma(axis)

    @property
    def is_k_major(self) -> bool:
        """Whether it is stored with K contiguous. Bytes always are, since ldmatrix cannot transpose them."""
        return self.source.dtype.itemsize == 1 or not self._is_aligned_along(-2)

    @property
    def is_direct(self) -> bool:
        """Whether it is stored as it lies in global memory."""
        return self._is_aligned_along(-1 if self.is_k_major else -2)

    @property
    def is_async(self) -> bool:
        """Whether cp.async can move it. Otherwise it goes through registers."""
        return self.is_direct and "cp.async" in mgpu.current_target().features

    @property
    def layout(self) -> mgpu.FragmentedLayout:
        """A layout whose vectors run along the dimension that is contiguous."""
        (rows, depth), bits = self.shape, 8 * self.source.dtype.itemsize
        if self.is_k_major:
            return mgpu.layouts.coalesced_layout(self.shape, bits) if self.is_direct else staging_layout(rows, depth)
        vector = 128 // bits
        down, across = rows // vector, mgpu.WARPGROUP_SIZE * vector // rows
        along_k = Digit(across, Axis.THREAD, 1), Digit(depth // across, Axis.REGISTER, across)
        return Layout(
            self.shape, (Digit(vector, Axis.ELEMENT, depth), Digit(down, Axis.THREAD, vector * depth), *along_k)
        )

    def copy(self, buffer: mgpu.GemmOperand, corner: Sequence[Any], left: Any) -> None:
        """Starts one step's copy, with zeros past the edges."""
        assert self.source.window is not None
        ref, mask = self.source.window.tile(corner, self.shape, self.layout, (left,))
        mgpu.cp_async(ref, buffer.with_k_along(1), swizzle=buffer.swizzle, layout=self.layout, mask=mask)

    def read(self, corner: Sequence[Any], left: Any) -> mgpu.FragmentedArray:
        """Returns one step, in registers."""
        return self.source.load(corner, self.shape, self.layout, (left,))


class _Pipeline:
    """The loop along K for one tile. Copies run `stages - 1` steps ahead, and loads into registers one."""

    def __init__(self, feeds: Sequence[_Feed], buffers: Sequence[mgpu.GemmOperand], stages: int, tile: Tile) -> None:
        self._tile, self._stages = tile, stages
        sides = list(zip(feeds, buffers, (tile.a, *[tile.b] * (len(feeds) - 1)), strict=True))
        self._copied, self._read = ([x for x in sides if x[0].is_async == is_async] for is_async in (True, False))

    def _at(self, feed: _Feed, corner: Sequence[Any], step: Any) -> tuple[tuple[Any, ...], Any]:
        k, depth = step * feed.shape[1], self._tile.depth
        return (*corner[:-1], corner[-1] + k), None if depth is None else depth - k

    def _copy(self, step: Any, stage: Any) -> None:
        for feed, buffer, corner in self._copied:
            feed.copy(buffer[stage], *self._at(feed, corner, step))

    def _load(self, step: Any) -> list[mgpu.FragmentedArray]:
        return [feed.read(*self._at(feed, corner, step)) for feed, _, corner in self._read]

    def _store(self, tiles: Sequence[mgpu.FragmentedArray], stage: Any) -> None:
        for (_, buffer, _), tile in zip(self._read, tiles, strict=True):
            tile.store_tiled(buffer[stage].with_k_along(1), buffer.swizzle, optimized=False)

    def run(self, steps: Any, multiply: Any, carry: Any) -> Any:
        """Runs `carry = multiply(step, stage, carry)` once each step's operands are in that stage."""
        zero, stages = mgpu.c(0, np.int32), self._stages
        with mgpu.loop(zero + (stages - 1), unroll=False) as step:
            self._copy(step, step)
        self._store(self._load(zero), 0)

        @mgpu.fori(zero + steps, (zero + (stages - 1), zero, carry), unroll=False)
        def loop(step: Any, state: Any) -> Any:
            free, stage, carry = state
            following = mgpu.select(stage == stages - 1, 0, stage + 1)
            mgpu.await_cp_async((stages - 2) * len(self._copied))
            self._copy(step + (stages - 1), free)
            tiles = self._load(step + 1)
            carry = multiply(step, stage, carry)
            self._store(tiles, following)
            return stage, following, carry

        mgpu.await_cp_async()  # The copies past the end wrote zeros.
        return loop.results[2]


def _add_compensated(total: mgpu.FragmentedArray, accumulator: Any) -> mgpu.FragmentedArray:
    """Moves a step's sum into the total. What rounding drops stays in the accumulator, as in Kahan's summation."""
    part = accumulator.value
    result = total + part
    dropped = part - (result - total)
    accumulator.set((dropped.abs() < np.inf).select(dropped, 0))
    return result


def portable_matmul(job: Job, config: Config) -> Any:
    """Launches the product."""
    problem, depth = job.problem, _depth(job.problem)
    shape = (config.tile_m, config.tile_n // problem.products)
    feeds = [_Feed(job.a, (shape[0], depth)), *(_Feed(b, (shape[1], depth)) for b in job.bs)]
    options: Any = {"stages": config.stages, "precision": "highest" if problem.is_exact else None}
    scratch = [
        mgpu.GemmScratch(
            *shape,
            depth,
            job.a.dtype,
            b_dtype=b.source.dtype,
            transpose_a=not feeds[0].is_k_major,
            transpose_b=b.is_k_major,
            **options,
        )
        for b in feeds[1:]
    ]

    def portable_matmul(ctx: mgpu.LaunchContext, scratch: Any) -> None:
        (a, *_), bs, sums = zip(*scratch, strict=True)

        def multiply(tile: Tile, step: Any, stage: Any, totals: Any) -> Any:
            for b, accumulator in zip(bs, sums, strict=True):
                mgpu.gemm(a[stage], b[stage], accumulator, synchronize=False)
            if not problem.promotes:
                return totals
            if problem.is_exact:
                return [_add_compensated(*pair) for pair in zip(totals, sums, strict=True)]
            parts = [accumulator.value for accumulator in sums]
            for accumulator in sums:
                accumulator.set(0)
            scales = [job.scales.load(tile, step, side, 0, shape[side], parts[0].layout) for side in (0, 1)]
            return [add_scaled(total, part, *scales) for total, part in zip(totals, parts, strict=True)]

        def finish(tile: Tile, _: None) -> None:
            for accumulator in sums:
                accumulator.set(0)
            steps = mgpu.ceil_div(problem.k if tile.depth is None else tile.depth, depth)
            totals = [accumulator.value for accumulator in sums if problem.promotes]
            totals = _Pipeline(feeds, (a, *bs), config.stages, tile).run(
                steps, functools.partial(multiply, tile), totals
            )
            products = [x.astype(problem.out_dtype) for x in totals or (accumulator.value for accumulator in sums)]
            job.fusion.result.store(products, tile.out, (tile.rows, None))

        job.scheduler(problem, config).for_each_tile(finish)

    return job.fusion.launch(portable_matmul, config.grid, (mgpu.WARPGROUP_SIZE, 1, 1), scratch)
