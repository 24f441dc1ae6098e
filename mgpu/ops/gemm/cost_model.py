"""The model that ranks the configurations of Hopper's kernel."""

import dataclasses
import math
from typing import Any

import mgpu
from mgpu.ops.gemm.candidates import candidates, resident_clusters
from mgpu.ops.gemm.problem import SWIZZLE, WGMMA_ROWS, Config, Problem, Route


@dataclasses.dataclass(frozen=True)
class Costs:
    """Cycles of a multiprocessor, fitted to an H200's times. A step is 128 bytes deep, so they hold for any type."""

    launch: float = 6670
    joining_a_cluster: float = 2250
    tile: float = 144
    # For each result of a step, and for each row of 128 bytes that the tensor cores read.
    product: float = 0.028
    shared_row: float = 0.9
    # For each row that TMA fetches, for one that straddles two lines, and for one that it fills with zeros.
    fetched_row: float = 1.28
    straddling_row: float = 3.2
    missing_row: float = 6.24
    # Of all the multiprocessors together: for a row from the L2 cache, and for a byte from memory.
    cached_row: float = 0.00988
    memory_byte: float = 0.000403
    latency: float = 2020
    stored_byte: float = 0.0231
    # Splitting K takes a semaphore that is zeroed and awaited, and each block's bytes that are sent and received.
    splitting: float = 5000
    sent_byte: float = 0.05
    # The factor by which a kernel slows if its epilogue has too few registers.
    spilling: float = 1.15
    # Resources that work side by side still slow each other, if only by drawing power. This is the norm's order.
    overlap: float = 6.39


_H200 = Costs()


def _fetching(problem: Problem, config: Config, side: int, costs: Costs) -> float:
    """Returns the cycles for which one operand keeps a block's TMA busy in each step."""
    size, whole = ((config.tile_m, problem.m), (config.tile_n, problem.n * problem.products))[side]
    present, route = min(size, whole), problem.routes[side]
    if route is Route.STAGED:
        return size * costs.missing_row
    is_trimmed = side == 0 and route is Route.K_MAJOR and config.consumers == 1
    row = costs.fetched_row if problem.aligned[side] else costs.straddling_row
    halves = 2 if route is Route.MN_MAJOR and size // (problem.products if side else 1) % 64 else 1
    return (halves * present * row + (0 if is_trimmed else size - present) * costs.missing_row) / config.cluster[
        1 - side
    ]


def estimated_cycles(problem: Problem, config: Config, target: Any, costs: Costs = _H200) -> float:
    """Returns a rough time, in which a step takes a little longer than its busiest resource."""
    m, n, size = config.tile_m, config.tile_n, math.prod(config.cluster_shape)
    clusters = min(config.clusters * config.splits, resident_clusters(size, target.multiprocessors))
    # Each group of ragged rows ends in a tile that is half empty, on average.
    ragged = 0 if problem.batch else problem.groups
    waves = mgpu.ceil_div(
        config.tiles(problem) * config.splits + ragged * config.tile_counts(problem)[1] // 2, clusters
    )
    steps = waves * max(1, config.steps(problem) // (1 if ragged else problem.groups or 1))
    rows, columns = min(m, problem.m), min(n, problem.n * problem.products)
    operand_rows = math.prod(problem.batch) * (problem.m + problem.n * problem.products * (ragged or 1))
    busy = (
        m * n * costs.product,
        m // WGMMA_ROWS * (WGMMA_ROWS + n) * costs.shared_row,
        _fetching(problem, config, 0, costs) + _fetching(problem, config, 1, costs),
        clusters * size * (rows / config.cluster[1] + columns / config.cluster[0]) * costs.cached_row,
        operand_rows * SWIZZLE * config.splits / waves * costs.memory_byte,
        costs.latency / config.stages,
    )
    step = sum(cycles**costs.overlap for cycles in busy) ** (1 / costs.overlap)
    if problem.has_epilogue and config.registers > (96 if config.overlap_stores else 128):
        # The few registers left have no room for a second set of rows, or for the masks of a ragged edge.
        step *= costs.spilling if config.rows_per_consumer > WGMMA_ROWS or problem.n * problem.products % n else 1
    ending = rows * n * (problem.out_dtype.itemsize * costs.stored_byte + 4 * (config.splits - 1) * costs.sent_byte)
    start = costs.launch + (size > 1) * costs.joining_a_cluster + (config.splits > 1) * waves * costs.splitting
    endings = (1 if config.overlap_stores else waves) * ending / config.splits
    return float(start + steps * step + waves * costs.tile + endings)


def hopper_configs(problem: Problem, target: Any) -> list[Config]:
    """Returns the configurations that fit: the one to use, and then the others from the fastest.

    How K is split decides how the sum rounds, so it follows from the sizes alone. Neither the operands' layouts nor
    what is fused around the product can then change its bits.
    """

    def ranked(problem: Problem) -> list[Config]:
        return sorted(candidates(problem, target), key=lambda config: estimated_cycles(problem, config, target))

    plain = Problem((), math.prod(problem.batch) * problem.m, problem.n, problem.k, problem.dtype, problem.dtype)
    splits, configs = 1 if problem.groups else ranked(plain)[0].splits, ranked(problem)
    first = next(config for config in configs if config.splits == splits)
    return [first, *(config for config in configs if config != first)]
