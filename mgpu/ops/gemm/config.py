"""What is multiplied, how the kernel is shaped, and the cost model that picks the second from the first."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import mgpu

# Rows in shared memory are one swizzle wide, which for 16-bit operands sets the step along K.
SWIZZLE = 128
TILE_K = 64
WGMMA_ROWS = 64
STAGING_BUFFERS = 2

_MOST_STAGES = 8
BARRIER_BYTES = 1024


@dataclasses.dataclass(frozen=True)
class Problem:
    """`(m, k) @ (k, n)`, where `b` is stored as `(n, k)` if `transpose_b`."""

    m: int
    n: int
    k: int
    dtype: np.dtype[Any]
    out_dtype: np.dtype[Any]
    transpose_b: bool = False
    # Each run of `scale_block` values along K has a scale of this type.
    scale_dtype: np.dtype[Any] | None = None
    scale_block: int = 0

    @property
    def k_steps(self) -> int:
        """The steps along K for each tile of the result."""
        return mgpu.ceil_div(self.k, TILE_K)


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of the kernel."""

    tile_m: int
    tile_n: int
    # Warpgroups that multiply. Each takes an equal share of the tile's rows.
    consumers: int
    stages: int
    # Blocks along M, which share their tiles of b, and along N, which share those of a.
    cluster: tuple[int, int]
    clusters: int
    # The height, in clusters' tiles, of the bands in which the result is walked.
    band: int
    # Keeps a finished tile in registers, and stores it while the tensor cores work on the next.
    overlap_stores: bool

    @property
    def rows_per_consumer(self) -> int:
        """The rows of a tile that one warpgroup computes."""
        return self.tile_m // self.consumers

    def tile_counts(self, problem: Problem) -> tuple[int, int]:
        """Returns how many clusters' tiles cover the result, along M and along N."""
        rows, columns = self.tile_m * self.cluster[0], self.tile_n * self.cluster[1]
        return mgpu.ceil_div(problem.m, rows), mgpu.ceil_div(problem.n, columns)


# (rows, columns, consumers) of the tiles worth trying.
_TILES = ((128, 256, 2), (128, 192, 2), (128, 128, 2), (128, 64, 2), (64, 256, 1), (64, 128, 1), (64, 64, 1))
_CLUSTERS = ((1, 1), (2, 1), (1, 2))

# The model's constants, in cycles of one multiprocessor.
_PRODUCTS_PER_CYCLE = 2048
_SHARED_BYTES_PER_CYCLE = 128
_L2_BYTES_PER_CYCLE = 8500
_LOAD_BYTES_PER_CYCLE = 64
_STORE_BYTES_PER_CYCLE = 32
_CYCLES_PER_TILE = 300
_CYCLES_TO_JOIN_A_CLUSTER = 1700
# Traffic that the tensor cores hide still draws power, and so lowers the clock.
_SHARED_TRAFFIC_SHARE, _L2_TRAFFIC_SHARE = 0.6, 0.01


def candidates(problem: Problem, multiprocessors: int, shared_memory_bytes: int) -> Iterator[Config]:
    """Yields the configurations that fit a GPU."""
    for (tile_m, tile_n, consumers), cluster in itertools.product(_TILES, _CLUSTERS):
        free = shared_memory_bytes - BARRIER_BYTES - consumers * STAGING_BUFFERS * WGMMA_ROWS * SWIZZLE
        stages = min(_MOST_STAGES, free // ((tile_m + tile_n) * SWIZZLE))
        config = Config(tile_m, tile_n, consumers, stages, cluster, clusters=1, band=1, overlap_stores=False)
        along_m, along_n = config.tile_counts(problem)
        waves = mgpu.ceil_div(along_m * along_n, max(1, multiprocessors // math.prod(cluster)))
        # No more clusters than it takes to finish in that many waves.
        clusters = mgpu.ceil_div(along_m * along_n, waves)
        # A wave reads the least where its patch of the result is square.
        square = math.sqrt(clusters * tile_n * cluster[1] / (tile_m * cluster[0]))
        band = min(along_m, 1 << round(math.log2(max(1, square))))
        # A tile of f32 results does not fit in the registers beside the next one's accumulator.
        overlap_stores = waves > 1 and problem.out_dtype.itemsize == 2
        yield dataclasses.replace(config, clusters=clusters, band=band, overlap_stores=overlap_stores)


def estimated_cycles(problem: Problem, config: Config) -> float:
    """Returns a rough time for ranking configurations: each step takes as long as its busiest resource."""
    m, n, blocks = config.tile_m, config.tile_n, config.clusters * math.prod(config.cluster)
    loaded_bytes = (m + n) * SWIZZLE
    tensor_cores = m * n * TILE_K / _PRODUCTS_PER_CYCLE
    shared_memory = m // WGMMA_ROWS * (WGMMA_ROWS + n) * SWIZZLE / _SHARED_BYTES_PER_CYCLE
    l2_cache = blocks * (m / config.cluster[1] + n / config.cluster[0]) * SWIZZLE / _L2_BYTES_PER_CYCLE
    step = max(tensor_cores, shared_memory, l2_cache, loaded_bytes / _LOAD_BYTES_PER_CYCLE)
    step += _SHARED_TRAFFIC_SHARE * shared_memory + _L2_TRAFFIC_SHARE * l2_cache
    waves = mgpu.ceil_div(math.prod(config.tile_counts(problem)), config.clusters)
    stores = (1 if config.overlap_stores else waves) * m * n * problem.out_dtype.itemsize / _STORE_BYTES_PER_CYCLE
    start = _CYCLES_TO_JOIN_A_CLUSTER if config.cluster != (1, 1) else 0
    return start + waves * (problem.k_steps * step + _CYCLES_PER_TILE) + stores


def choose_config(problem: Problem, multiprocessors: int, shared_memory_bytes: int) -> Config:
    """Returns the configuration that the model expects to be fastest."""
    fitting = candidates(problem, multiprocessors, shared_memory_bytes)
    return min(fitting, key=lambda config: estimated_cycles(problem, config))
