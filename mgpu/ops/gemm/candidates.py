"""The configurations that Hopper's kernel can have."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import mgpu
from mgpu.ops.gemm.config import Config
from mgpu.ops.gemm.loader import STAGING_WARPGROUPS
from mgpu.ops.gemm.problem import BARRIER_BYTES, Deferral, Problem, size_in_bytes
from mgpu.ops.gemm.writer import staging_scratch
from mgpu.ops.warpgroups import SWIZZLE, WGMMA_ROWS

# (rows, columns, consumers) of the tiles worth trying.
_TILES = (
    *((rows, columns, rows // WGMMA_ROWS) for rows in (64, 128) for columns in range(256, 0, -32)),
    *((192, columns, 3) for columns in range(192, 64, -32)),
    *((256, columns, 2) for columns in (192, 160, 128, 96, 64)),
)
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1))
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
# In elements. A larger one leaves no registers for the other splits' shares.
LARGEST_SPLIT_TILE = 128 * 256
_MOST_STAGES = 16
# The registers that each thread has for accumulators, by the number of consumers.
_ACCUMULATOR_REGISTERS = {1: 192, 2: 192, 3: 120}


def resident_clusters(blocks: int, multiprocessors: int) -> int:
    """Returns how many clusters of that size run at once. Large ones leave some multiprocessors stranded."""
    return max(1, (multiprocessors if blocks <= 2 else multiprocessors * 10 // 11) // blocks)


def _suits(problem: Problem, config: Config) -> bool:
    is_small = max(config.tile_m, config.tile_n) <= 128
    if not is_small and (problem.is_staged or problem.has_column_scales):
        return False
    if config.cluster != (1, 1) and (problem.groups or problem.is_staged):
        return False
    if config.splits > 1 and (problem.groups or problem.k < 2 * config.splits * problem.tile_k):
        return False
    if config.tile_m * config.tile_n > LARGEST_SPLIT_TILE and config.splits > 1:
        return False
    if problem.promotes and (config.tile_n.bit_count() > 1 or config.consumers > 2):
        return False
    # Rows of 128 bytes move fastest. Narrower tiles only serve to fill waves, which splits and ragged groups do anyway.
    return config.tile_n % (64 if problem.groups or config.splits > 1 else 32 * problem.products) == 0


def _shapes(problem: Problem, target: Any, forced_splits: int) -> Iterator[Config]:
    """Splitting pays only within one wave. Two plain tiles can go further, for a product that must split so."""
    for tile, cluster in itertools.product(_TILES, _CLUSTERS):
        tiles, blocks = Config(*tile, cluster=cluster).tiles(problem), math.prod(cluster)
        most = max(1, resident_clusters(blocks, target.multiprocessors) // tiles) if blocks <= 2 else 1
        is_plain = blocks == 1 and tile[:2] in ((64, 64), (128, 128))
        counts = (splits for splits in _SPLITS if splits <= most or (is_plain and splits == forced_splits))
        yield from (Config(*tile, cluster=cluster, splits=splits) for splits in counts)


def candidates(problem: Problem, target: Any, forced_splits: int = 1) -> Iterator[Config]:
    """Yields the configurations that fit a GPU, some of which split K in `forced_splits`."""
    for config in _shapes(problem, target, forced_splits):
        if not _suits(problem, config):
            continue
        cluster, splits = config.cluster, config.splits
        room = resident_clusters(math.prod(cluster), target.multiprocessors)
        waves = mgpu.ceil_div(config.tiles(problem) * splits, room)
        free = target.shared_memory_bytes - BARRIER_BYTES - size_in_bytes(staging_scratch(config.consumers))
        stages = min(
            _MOST_STAGES,
            max(2, config.steps(problem) * config.tiles(problem)),
            free // ((config.tile_m + config.tile_n) * SWIZZLE),
        )
        stages -= stages % STAGING_WARPGROUPS if problem.is_staged else 0
        if stages < 2:
            continue
        # No more clusters than it takes to finish in that many waves. A cluster that splits K takes a single tile.
        clusters = room if problem.groups else mgpu.ceil_div(config.tiles(problem), waves if splits == 1 else 1)
        # A wave reads the least where its patch of the result is square.
        square = math.sqrt(clusters * config.tile_n * cluster[1] / (config.tile_m * cluster[0]))
        band = min(config.tile_counts(problem)[0], 1 << round(math.log2(max(1, square))))
        overlap_stores = waves > 1 and splits == 1 and problem.deferral is not Deferral.NOTHING
        overlap_stores &= 1.5 * config.registers <= _ACCUMULATOR_REGISTERS[config.consumers]
        yield dataclasses.replace(config, stages=stages, clusters=clusters, band=band, overlap_stores=overlap_stores)
