"""How the rows of a matrix are dealt to threads, warpgroups and the blocks of a cluster."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import mgpu
from mgpu.layouts import Axis, Digit, Layout

_ACCESS_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """A row is shared by `blocks`, each takes `chunks` of it in turn, and a chunk gives each thread `unroll` vectors.

    One chunk stays in registers. Several wait in shared memory if `staged`, and are otherwise read again.
    """

    vector: int
    unroll: int
    threads_per_row: int
    blocks: int = 1
    chunks: int = 1
    staged: bool = False
    # If not 0, about this many blocks for each multiprocessor loop over the rows.
    resident_blocks: int = 0

    @property
    def lanes(self) -> int:
        """The threads of one warpgroup that share a row."""
        return min(self.threads_per_row, mgpu.WARPGROUP_SIZE)

    @property
    def warpgroups(self) -> int:
        """The warpgroups of a block, which lie side by side."""
        return self.threads_per_row // self.lanes

    @property
    def shape(self) -> tuple[int, int, int]:
        """A warpgroup's part of a chunk: rows, vectors and elements."""
        return mgpu.WARPGROUP_SIZE // self.lanes, self.unroll * self.lanes, self.vector

    @property
    def layout(self) -> Layout:
        """Neighbouring threads hold neighbouring vectors, and each thread's are all in one row."""
        rows, vectors, vector = self.shape
        along_row = Digit(self.lanes, Axis.THREAD, vector), Digit(self.unroll, Axis.REGISTER, self.lanes * vector)
        return Layout(
            self.shape, (Digit(vector, Axis.ELEMENT, 1), *along_row, Digit(rows, Axis.THREAD, vectors * vector))
        )

    @property
    def reach(self) -> int:
        """The longest row that fits."""
        return self.blocks * self.chunks * self.threads_per_row * self.unroll * self.vector


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def choose_plan(length: int, dtypes: Sequence[Any], *, sums_columns: bool = False) -> Plan:
    """Returns the plan for rows of that length, in one matrix of each of `dtypes`."""
    target = mgpu.current_target()
    vector = math.gcd(length, _ACCESS_BYTES // max(dtype.itemsize for dtype in dtypes))
    vectors, most_blocks = length // vector, 8 if "clusters" in target.features else 1
    unroll = min(8, (16 if sums_columns else 32) // vector)
    threads = _power_of_two_above(mgpu.ceil_div(vectors, unroll))
    if threads <= 512 * most_blocks:
        blocks = mgpu.ceil_div(threads, 512)
        return Plan(
            vector, mgpu.ceil_div(vectors, threads), threads // blocks, blocks, resident_blocks=2 * sums_columns
        )
    chunks = mgpu.ceil_div(vectors, unroll * 256 * most_blocks)
    size = chunks * unroll * 256 * vector * sum(dtype.itemsize for dtype in dtypes)
    staged = "cp.async" in target.features and size <= target.shared_memory_bytes - 4096
    return Plan(vector, unroll, 256, most_blocks, chunks, staged, 2 * sums_columns)
