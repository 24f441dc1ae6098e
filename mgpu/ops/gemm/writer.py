"""Storing a finished tile, a chunk at a time: through the epilogue, shared memory and TMA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import mgpu
from mgpu.ops.fragments import joined
from mgpu.ops.warpgroups import SWIZZLE, WARPS, WGMMA_ROWS, warp_in_group

_BUFFERS = 2
_WARP = mgpu.ThreadSubset.WARP

Tiles = Sequence[mgpu.FragmentedArray]


def staging_scratch(warpgroups: int, rows: int = WGMMA_ROWS) -> jax.ShapeDtypeStruct:
    """Returns the shared memory that writers need, for chunks of that many rows."""
    return jax.ShapeDtypeStruct((warpgroups, _BUFFERS, rows, SWIZZLE), np.int8)


class Place(NamedTuple):
    """A corner in the result and, in a ragged product, how many rows from there on may be written."""

    corner: tuple[Any, ...]
    rows: Any

    def moved(self, down: Any, across: Any) -> "Place":
        """Returns the place that many rows and columns further on."""
        *batch, row, column = self.corner
        return Place((*batch, row + down, column + across), None if self.rows is None else self.rows - down)

    @property
    def valid(self) -> tuple[Any, None]:
        """The same limit, as tiles take it."""
        return self.rows, None


class Writer:
    """One warpgroup's path to the result. Each warp stores the rows that it holds, so none waits for another."""

    def __init__(self, ctx: mgpu.LaunchContext, result: mgpu.Epilogue, staging: Any) -> None:
        self._ctx, self._result, self._staging = ctx, result, staging
        self._next_buffer = mgpu.Variable(0)
        self.height = staging.type.shape[-2]
        # An epilogue's own work needs registers too.
        widest = max(2 + 2 * result.computes, *(window.dtype.itemsize for window in result.outputs))
        self.width = SWIZZLE // widest

    def prefetch(self, corner: Sequence[Any], shape: Sequence[int]) -> None:
        """Starts bringing what a tile's epilogue reads into the L2 cache."""
        for window in self._result.inputs:
            if window.suits_tma():
                self._ctx.async_prefetch(gmem_ref=window.ref, gmem_slice=window.part(corner, shape))

    def _chunks(self, tiles: Tiles, place: Place) -> list[tuple[Tiles, Place]]:
        (rows, columns), height = tiles[0].shape, self.height
        return [
            ([tile[i : i + height, j : min(j + self.width, columns)] for tile in tiles], place.moved(i, j))
            for i in range(0, rows, height)
            for j in range(0, columns, self.width)
        ]

    def _fetch(self, products: Tiles, place: Place) -> Tiles:
        return self._result.fetch(place.corner, products[0].shape, products[0].layout, place.valid)

    def outputs(self, products: Tiles, place: Place) -> Tiles:
        """Returns what the epilogue makes of a tile of each product."""
        chunks = self._chunks(products, place)
        computed = [self._result.compute(tiles, at.corner, self._fetch(tiles, at)) for tiles, at in chunks]
        across = len(chunks) * self.height // products[0].shape[0]
        return [joined(parts, across) for parts in zip(*computed, strict=True)]

    def stores(self, outputs: Tiles, place: Place) -> list[Callable[[], None]]:
        """Returns the steps that store a tile of each output. None needs anything of another."""
        return [functools.partial(self._store, *chunk) for chunk in self._chunks(outputs, place)]

    def phases(self, products: Tiles, place: Place) -> list[Callable[[], None]]:
        """Returns the steps that compute and store a tile's outputs. Each hands registers to the next."""
        chunks = self._chunks(products, place)
        fetched: list[Tiles] = []
        computed: list[Tiles] = []

        def compute(number: int) -> None:
            tiles, at = chunks[number]
            computed.append(self._result.compute(tiles, at.corner, fetched[number]))
            # The next chunk's loads land while this one is stored.
            fetched.extend(self._fetch(*chunk) for chunk in chunks[number + 1 : number + 2])

        def store(number: int) -> None:
            self._store(computed[number], chunks[number][1])

        later = [functools.partial(phase, number) for number in range(len(chunks)) for phase in (compute, store)]
        return [lambda: fetched.append(self._fetch(*chunks[0])), *later]

    def finish(self, products: Tiles, place: Place) -> None:
        """Computes and stores a tile's outputs. In each chunk, each warp must hold a run of rows."""
        for phase in self.phases(products, place):
            phase()

    def _store(self, outputs: Tiles, place: Place) -> None:
        for window, chunk in zip(self._result.outputs, outputs, strict=True):
            row_bytes = chunk.shape[1] * window.dtype.itemsize
            # A ragged edge is stored row by row, and TMA reads from multiples of 128 bytes.
            if window.suits_tma() and row_bytes >= (32 if place.rows is None else SWIZZLE):
                self._store_by_tma(window, chunk, place, row_bytes)
            else:
                window.store(chunk, place.corner, place.valid)

    def _store_by_tma(self, window: mgpu.Window, chunk: mgpu.FragmentedArray, place: Place, swizzle: int) -> None:
        rows, width, warp = self.height // WARPS, chunk.shape[1], warp_in_group()
        buffer = mgpu.memref_slice(self._staging, self._next_buffer.get())
        self._next_buffer.set((self._next_buffer.get() + 1) % _BUFFERS)
        # Each warp keeps to its own part of the buffer, whatever the type.
        part = rows * SWIZZLE // window.dtype.itemsize
        buffer = mgpu.memref_reinterpret(buffer, (WARPS, 1, rows, width), (part, part, width, 1), window.dtype)
        # 16-bit values go by stmatrix, at which the warp meets anyway.
        self._ctx.await_async_copy(_BUFFERS - 1, True, scope=None if window.dtype.itemsize == 2 else _WARP)
        chunk.store_tiled(buffer, swizzle, optimized=False)
        mgpu.commit_shared(_WARP)
        own, place = mgpu.memref_slice(buffer, (warp, 0)), place.moved(warp * rows, 0)

        def copy(first: Any, count: int, **options: Any) -> None:
            source, part = mgpu.memref_slice(own, mgpu.ds(first, count)), place.moved(first, 0).corner
            target = {"dst_ref": window.ref, "gmem_slice": window.part(part, (count, width))}
            self._ctx.async_copy(src_ref=source, swizzle=swizzle, **target, **options)

        issuer = mgpu.single_thread_predicate(_WARP)
        if place.rows is not None:
            with mgpu.when(place.rows < rows):
                copy(mgpu.lane_idx() % rows, 1, predicate=mgpu.lane_idx() < place.rows, arrive=False)
            issuer &= place.rows >= rows
        copy(0, rows, predicate=issuer)
