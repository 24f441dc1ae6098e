"""Storing a finished tile: from registers through shared memory to global memory, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.config import STAGING_BUFFERS, SWIZZLE, WGMMA_ROWS, Config, Problem


def staging_scratch(problem: Problem, config: Config, rows: int = WGMMA_ROWS) -> jax.ShapeDtypeStruct:
    """Returns the shared memory that the consumers' epilogues need, for chunks of that many rows."""
    chunk = (rows, SWIZZLE // problem.out_dtype.itemsize)
    return jax.ShapeDtypeStruct((config.consumers, STAGING_BUFFERS, *chunk), problem.out_dtype)


class Epilogue:
    """One warpgroup's path to the result. Each warp stores the rows that it holds, so none waits for another."""

    def __init__(self, ctx: mgpu.LaunchContext, out: Any, staging: Any) -> None:
        self._ctx, self._out, self._staging = ctx, out, staging
        self._next_buffer = mgpu.Variable(0)
        self.height, self.width = staging.type.shape[-2:]

    def stores(self, tile: mgpu.FragmentedArray, row: Any, column: Any) -> list[Callable[[], None]]:
        """Returns the steps that store a tile at that corner. TMA leaves out what lies past the edges."""
        height, width = self.height, self.width
        return [
            functools.partial(self.store_chunk, tile[i : i + height, j : j + width], row + i, column + j)
            for i in range(0, tile.shape[0], height)
            for j in range(0, tile.shape[1], width)
        ]

    def store_chunk(self, chunk: mgpu.FragmentedArray, row: Any, column: Any) -> None:
        """Stores one chunk, of which each warp must hold a run of rows."""
        warp, warp_rows = mgpu.ThreadSubset.WARP, self.height // 4
        buffer = mgpu.memref_slice(self._staging, self._next_buffer.get())
        self._next_buffer.set((self._next_buffer.get() + 1) % STAGING_BUFFERS)
        # 16-bit values go by stmatrix, at which the warp meets anyway.
        meeting = None if mgpu.bitwidth(chunk.mlir_dtype) == 16 else warp
        self._ctx.await_async_copy(STAGING_BUFFERS - 1, await_read_only=True, scope=meeting)
        chunk.store_untiled(buffer, swizzle=SWIZZLE)
        mgpu.commit_shared(warp)
        first = mgpu.warp_idx() % 4 * warp_rows
        self._ctx.async_copy(
            src_ref=mgpu.memref_slice(buffer, mgpu.ds(first, warp_rows)),
            dst_ref=self._out,
            gmem_slice=(mgpu.ds(row + first, warp_rows), mgpu.ds(column, chunk.shape[1])),
            swizzle=SWIZZLE,
            predicate=mgpu.single_thread_predicate(warp),
        )
