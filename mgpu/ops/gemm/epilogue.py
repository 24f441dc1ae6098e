"""Storing a finished tile: from registers through shared memory to global memory, a chunk at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax

import mgpu
from mgpu.ops.gemm.config import STAGING_BUFFERS, SWIZZLE, WGMMA_ROWS, Config, Problem

_WARP_ROWS = WGMMA_ROWS // 4


def staging_scratch(problem: Problem, config: Config) -> jax.ShapeDtypeStruct:
    """Returns the shared memory that the consumers' epilogues need."""
    chunk = (WGMMA_ROWS, SWIZZLE // problem.out_dtype.itemsize)
    return jax.ShapeDtypeStruct((config.consumers, STAGING_BUFFERS, *chunk), problem.out_dtype)


class Epilogue:
    """One warpgroup's path to the result. Each warp stores the rows that it holds, so none waits for another."""

    def __init__(self, ctx: mgpu.LaunchContext, out: Any, staging: Any) -> None:
        self._ctx, self._out, self._staging = ctx, out, staging
        self._next_buffer = mgpu.Variable(0)

    def stores(self, tile: mgpu.FragmentedArray, row: Any, column: Any) -> list[Callable[[], None]]:
        """Returns the steps that store a tile at that corner. TMA leaves out what lies past the edges."""
        width = self._staging.type.shape[-1]
        return [
            functools.partial(self._store_chunk, tile[i : i + WGMMA_ROWS, j : j + width], row + i, column + j)
            for i in range(0, tile.shape[0], WGMMA_ROWS)
            for j in range(0, tile.shape[1], width)
        ]

    def _store_chunk(self, chunk: mgpu.FragmentedArray, row: Any, column: Any) -> None:
        warp = mgpu.ThreadSubset.WARP
        buffer = mgpu.memref_slice(self._staging, self._next_buffer.get())
        self._next_buffer.set((self._next_buffer.get() + 1) % STAGING_BUFFERS)
        self._ctx.await_async_copy(STAGING_BUFFERS - 1, await_read_only=True, scope=warp)
        chunk.store_untiled(buffer, swizzle=SWIZZLE)
        mgpu.commit_shared(warp)
        first = mgpu.warp_idx() % 4 * _WARP_ROWS
        self._ctx.async_copy(
            src_ref=mgpu.memref_slice(buffer, mgpu.ds(first, _WARP_ROWS)),
            dst_ref=self._out,
            gmem_slice=(mgpu.ds(row + first, _WARP_ROWS), mgpu.ds(column, chunk.shape[1])),
            swizzle=SWIZZLE,
            predicate=mgpu.single_thread_predicate(warp),
        )
