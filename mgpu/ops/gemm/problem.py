"""What is multiplied, and the shape of the kernel that multiplies it."""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import mgpu
from mgpu.ops.warpgroups import SWIZZLE

BARRIER_BYTES = 1024
SCALE_BLOCK = 128


class Route(enum.Enum):
    """How an operand reaches shared memory."""

    K_MAJOR = enum.auto()  # By TMA, with K contiguous.
    MN_MAJOR = enum.auto()  # By TMA, to be transposed by the tensor cores.
    STAGED = enum.auto()  # Through registers, which allow any strides and any prologue.


class Deferral(enum.Enum):
    """What of a finished tile's epilogue can wait until the tensor cores work on the next. It must fit in 16 bits."""

    NOTHING = enum.auto()
    STORES = enum.auto()
    EVERYTHING = enum.auto()


def route_of(sources: Sequence[mgpu.Prologue]) -> Route:
    """Returns the fastest route that suits all these `(..., rows, K)` operands."""
    for route, minor_axis in ((Route.K_MAJOR, -1), (Route.MN_MAJOR, -2)):
        is_allowed = route is Route.K_MAJOR or sources[0].dtype.itemsize == 2
        if is_allowed and all(x.window and x.window.suits_tma(minor_axis) for x in sources):
            return route
    return Route.STAGED


def alignment(source: mgpu.Prologue) -> int:
    """Returns the bytes, up to a line of the cache, by whose multiples an operand's rows are apart."""
    return math.gcd(SWIZZLE, max(source.window.strides[-2:]) * source.dtype.itemsize if source.window else 0)


def size_in_bytes(arrays: Any) -> int:
    """Returns the memory that a pytree of arrays takes."""
    return sum(math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype) // 8 for x in jax.tree.leaves(arrays))


@dataclasses.dataclass(frozen=True)
class Problem:
    """What a kernel's shape depends on, for `(*batch, m, k) @ (*batch, n, k).mT`."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    dtype: np.dtype[Any]
    out_dtype: np.dtype[Any]
    routes: tuple[Route, Route] = (Route.K_MAJOR, Route.K_MAJOR)
    alignments: tuple[int, int] = (SWIZZLE, SWIZZLE)
    deferral: Deferral = Deferral.NOTHING
    # Whether the epilogue computes anything, for which it needs registers.
    has_epilogue: bool = False
    # Two for a gated unit, whose tiles hold the same columns of both products side by side.
    products: int = 1
    # Whether each step's product is added to the total outside the tensor cores, with its block scales if any.
    promotes: bool = False
    has_column_scales: bool = False
    # The values along K that share one of the scales that Blackwell's tensor cores apply.
    scale_run: int = 0
    # The groups of a ragged product, whose tiles are not known until it runs.
    groups: int = 0
    # Whether f32 must be multiplied as f32, which no tensor core does.
    is_exact: bool = False

    @property
    def tile_k(self) -> int:
        """The step along K, which is one swizzle wide."""
        return int(8 * SWIZZLE // jax.dtypes.itemsize_bits(self.dtype))

    @property
    def is_staged(self) -> bool:
        """Whether some operand goes through registers."""
        return Route.STAGED in self.routes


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
