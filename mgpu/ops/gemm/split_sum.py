"""Adding up the partial products of the blocks that share a tile's K, in an order that never changes."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import mgpu
from mgpu.ops.warpgroups import WARP_ROWS, WARPS, WGMMA_ROWS, warp_in_group

_Parts = Sequence[mgpu.FragmentedArray]


@dataclasses.dataclass(frozen=True)
class SplitSum:
    """Each block owns some of the tile's columns, and the others leave it their shares in the L2 cache.

    A warp waits for its counterparts, so a tile's blocks must lie close in the grid, which starts in order. A
    cluster would promise more, but large ones strand multiprocessors, and its shared memory is better spent on stages.
    """

    splits: int
    # The warpgroups of one split, in the whole grid.
    warpgroups: int
    # Each has this many accumulators of this shape.
    parts: int
    shape: tuple[int, int]
    is_stored_by_rows: bool = True

    @property
    def _width(self) -> int:
        """The columns of a share. Rows that are stored as such are as long as TMA can take them."""
        columns = self.shape[1]
        widths = (8, 16, *range(32, columns, 32)) if self.is_stored_by_rows else range(8, columns, 8)
        return next((x for x in widths if columns % x == 0 and columns // x <= self.splits), columns)

    @property
    def _owners(self) -> int:
        return self.shape[1] // self._width

    def scratch(self) -> tuple[mgpu.Workspace, mgpu.Semaphore]:
        """Returns what `finish` takes."""
        shape = (self.warpgroups, self._owners, self.splits, self.parts, self.shape[0] * self._width)
        return mgpu.Workspace(shape, np.float32, zeroed=False), mgpu.Semaphore(self.warpgroups * WARPS)

    def finish(
        self,
        scratch: Any,
        warpgroup: Any,
        split: Any,
        parts: _Parts,
        use: Callable[[_Parts, Any], None],
        rows: Any = WGMMA_ROWS,
    ) -> None:
        """Calls `use(totals, first column)` for this block's columns, in the warps that hold the first `rows`."""
        (workspace, semaphores), warp, width = scratch, warp_in_group(), self._width
        arrived = semaphores[warpgroup * WARPS + warp]
        # By 16 rows, half of those, row, 8 columns, lane and element. A thread's four elements lie side by side.
        dims = (self.shape[0] // WARP_ROWS, 2, 8, width // 8, 4, 2)
        strides = (math.prod(dims[1:]), 2, 16, 128, 4, 1)
        shares = [[x[:, i * width : (i + 1) * width].reshape(dims) for i in range(self._owners)] for x in parts]

        def place(owner: Any, source: Any, part: int) -> Any:
            first = mgpu.memref_slice(workspace, (warpgroup, owner, source, part))
            return mgpu.memref_reinterpret(first, dims, strides, parts[0].mlir_dtype)

        def where(condition: Any) -> mgpu.FragmentedArray:
            return mgpu.FragmentedArray.splat(condition, dims, shares[0][0].layout, is_signed=False)

        def total(part: int) -> mgpu.FragmentedArray:
            own, *later = shares[part]
            for owner, share in enumerate(later, 1):
                own = where(split == owner).select(share, own)
            terms = []
            for source in range(self.splits):
                ref, is_sent = place(split, source, part), where(split != source)
                sent = mgpu.FragmentedArray.load_untiled(ref, layout=own.layout, is_signed=own.is_signed, mask=is_sent)
                terms.append(is_sent.select(sent, own))
            return functools.reduce(operator.add, terms).reshape((self.shape[0], width)).to_layout(mgpu.WGMMA_LAYOUT)

        with mgpu.when(warp * WARP_ROWS < rows):
            for owner in range(self._owners):
                with mgpu.when(split != owner):
                    for part in range(self.parts):
                        shares[part][owner].store_untiled(place(owner, split, part))
            arrived.signal(memory_scope="gpu")
            with mgpu.when(split < self._owners):
                arrived.wait(self.splits * mgpu.WARP_SIZE, decrement=False, scope=None, memory_scope="gpu")
                use([total(part) for part in range(self.parts)], split * width)
