"""The shape of a matmul kernel: its tiles, stages, clusters and grid."""

import dataclasses
import math
from typing import Any

import mgpu
from mgpu.ops.gemm.problem import Problem, Route


@dataclasses.dataclass(frozen=True)
class Config:
    """The shape of the kernel."""

    tile_m: int
    tile_n: int
    # Warpgroups that multiply. Each takes an equal share of the tile's rows.
    consumers: int
    stages: int = 1
    # Blocks along M, which share their tiles of b, and along N, which share those of a.
    cluster: tuple[int, int] = (1, 1)
    # The clusters that share one tile's steps along K. If there are several, each takes a single tile.
    splits: int = 1
    clusters: int = 1
    # The height, in clusters' tiles, of the bands in which the result is walked.
    band: int = 1
    # Keeps a finished tile in registers, and stores it while the tensor cores work on the next.
    overlap_stores: bool = False
    # Computes the transposed result, to which the other fields then refer. wgmma takes rows by 64, but columns by 8.
    is_swapped: bool = False

    @property
    def rows_per_consumer(self) -> int:
        """The rows of a tile that one warpgroup computes."""
        return self.tile_m // self.consumers

    @property
    def registers(self) -> int:
        """The registers that each thread's share of the accumulator takes."""
        return self.rows_per_consumer * self.tile_n // mgpu.WARPGROUP_SIZE

    @property
    def cluster_shape(self) -> tuple[int, int, int]:
        """The cluster to launch."""
        return *self.cluster, 1

    @property
    def grid(self) -> tuple[int, int, int]:
        """The grid to launch: clusters lie side by side along x."""
        return self.clusters * self.splits * self.cluster[0], self.cluster[1], 1

    def position(self) -> tuple[Any, Any, Any]:
        """Returns, inside a kernel, this block's first tile, its split, and its place along M in its cluster."""
        cluster, place = divmod(mgpu.block_idx("x"), self.cluster[0])
        # Neighbouring blocks run faster if they read the same data, so pairs of tiles take each split together.
        pair = 2 if self.splits > 1 and self.cluster == (1, 1) and self.clusters % 2 == 0 else 1
        group, within = divmod(cluster, pair * self.splits)
        return group * pair + within % pair, within // pair, place

    def trims_a(self, problem: Problem) -> bool:
        """Returns whether only the rows that `a` has are copied. TMA is slow to fill those past the edge with zeros."""
        return self.consumers == 1 and problem.routes[0] is Route.K_MAJOR

    def tile_counts(self, problem: Problem) -> tuple[int, int]:
        """Returns how many clusters' tiles cover one matrix of the result, along M and along N."""
        rows, columns = self.tile_m * self.cluster[0], self.tile_n * self.cluster[1] // problem.products
        return mgpu.ceil_div(problem.m, rows), mgpu.ceil_div(problem.n, columns)

    def tiles(self, problem: Problem) -> int:
        """Returns how many clusters' tiles there are in all."""
        return math.prod((*problem.batch, *self.tile_counts(problem)))

    def steps(self, problem: Problem) -> int:
        """Returns a block's steps along K for each tile."""
        return int(mgpu.ceil_div(problem.k, problem.tile_k * self.splits))
