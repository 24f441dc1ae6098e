"""`Row`: what a row kernel's body sees. It hides where the row is held, and by whom."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import mgpu
from mgpu import FragmentedArray
from mgpu.ops.rows.exchange import COMBINE, Exchange
from mgpu.ops.rows.plan import Plan

_IDENTITY = {"add": 0.0, "max": -math.inf}


class Chunk:
    """Part of a row. Each operand is an attribute, in f32, that is fetched when it is first used."""

    def __init__(self, fetch: Callable[[str], FragmentedArray]) -> None:
        self._fetch = functools.cache(fetch)

    def __getattr__(self, name: str) -> FragmentedArray:
        return self._fetch(name)


ChunkFunction = Callable[[Chunk], Any]


class Place:
    """The rows that a block is working on, and where this warpgroup's chunks of them lie."""

    def __init__(self, plan: Plan, shape: Sequence[int], first_row: Any, part: Any, may_overrun: bool) -> None:
        self.plan, (self.rows, self.length), self.first_row, self._part = plan, shape, first_row, part
        self._may_overrun = may_overrun

    def _first_vector(self, chunk: Any) -> Any:
        plan = self.plan
        return ((self._part * plan.chunks + chunk) * plan.warpgroups + mgpu.warpgroup_idx()) * plan.shape[1]

    def _iota(self, axis: int) -> FragmentedArray:
        return FragmentedArray.broadcasted_iota(np.int32, self.plan.shape[:2], axis, self.plan.layout.reduce((2,)))

    def columns(self, chunk: Any) -> FragmentedArray:
        """Returns each element's column."""
        plan = self.plan
        vectors, elements = (FragmentedArray.broadcasted_iota(np.int32, plan.shape, d, plan.layout) for d in (1, 2))
        return (vectors + self._first_vector(chunk)) * plan.vector + elements

    def inside(self, chunk: Any, check_rows: bool = True) -> FragmentedArray | None:
        """Returns which vectors lie inside the matrix, or None if all do."""
        mask = None
        if self.plan.reach > self.length:
            mask = self._iota(1) < self.length // self.plan.vector - self._first_vector(chunk)
        if check_rows and self._may_overrun:
            in_rows = self._iota(0) < self.rows - self.first_row
            mask = in_rows if mask is None else mask & in_rows
        return mask

    def window(self, matrix: Any, chunk: Any, first_row: Any = None) -> Any:
        """Returns a chunk of a matrix. It may reach past the edges."""
        rows, vectors, vector = self.plan.shape
        start = self.first_row if first_row is None else first_row
        corner = mgpu.ds(start, rows), mgpu.ds(self._first_vector(chunk), vectors)
        return mgpu.memref_slice(
            mgpu.memref_reshape(matrix, (matrix.type.shape[0], self.length // vector, vector)), corner
        )

    def load(self, array: Any, chunk: Any) -> FragmentedArray:
        """Loads a chunk of a matrix, or of a vector that all rows share."""
        plan = self.plan
        if array.type.rank == 2:
            return FragmentedArray.load_untiled(self.window(array, chunk), layout=plan.layout, mask=self.inside(chunk))
        vectors, layout = mgpu.memref_unfold(array, 0, (None, plan.vector)), plan.layout.reduce((0,))
        numbers = FragmentedArray.broadcasted_iota(np.int32, plan.shape[1:2], 0, layout.reduce((1,)))
        mask = numbers < vectors.type.shape[0] - self._first_vector(chunk) if plan.reach > self.length else None
        window = mgpu.memref_slice(vectors, mgpu.ds(self._first_vector(chunk), plan.shape[1]))
        loaded = FragmentedArray.load_untiled(window, layout=layout, mask=mask)
        return loaded.broadcast_in_dim(plan.shape, (1, 2), plan.layout)

    def or_else(self, values: FragmentedArray, fill: float, mask: FragmentedArray | None) -> FragmentedArray:
        """Returns `values` with `fill` outside a mask from `inside`."""
        return (
            values if mask is None else mask.broadcast_in_dim(values.shape, (0, 1), values.layout).select(values, fill)
        )

    def over_chunks(self, body: Callable[[Any, Any], Any], carry: Any = None) -> Any:
        """Runs `carry = body(chunk, carry)` for each chunk."""
        if self.plan.chunks == 1:
            return body(0, carry)
        loop = mgpu.fori(mgpu.c(self.plan.chunks, np.int32), [carry], unroll=False)
        return loop(lambda chunk, boxed: [body(chunk, boxed[0])]).result


def as_statistic(value: Any) -> FragmentedArray:
    """Returns a row's scalar as an array that combines with its chunks. No thread holds parts of two rows."""
    return FragmentedArray.splat(value, (), is_signed=None if value.type == mgpu.c(0, np.float32).type else True)


def _own_element(array: FragmentedArray) -> Any:
    return mgpu.Scalar(array.slots().element(0))


class Row:
    """One row, for the threads that share it. Functions of a `Chunk` say what to compute from its elements."""

    def __init__(self, place: Place, fetch: Callable[[str, Any], FragmentedArray], exchange: Exchange) -> None:
        self._place, self._fetch, self._exchange = place, fetch, exchange
        self.length = place.length
        self._number = place.first_row + mgpu.thread_idx() // place.plan.threads_per_row

    def chunk(self, number: Any) -> Chunk:
        """Returns one of this thread's chunks. Besides the operands, it has each element's `column`."""
        return Chunk(
            lambda name: (
                self._place.columns(number) if name == "column" else self._fetch(name, number).astype(np.float32)
            )
        )

    def max(self, function: ChunkFunction) -> FragmentedArray:
        """Returns the largest value that `function` gives anywhere in the row."""
        return self._reduce("max", [function])[0]

    def sums(self, *functions: ChunkFunction) -> list[FragmentedArray]:
        """Returns the sum over the row of each of up to three functions. Together they cost one exchange."""
        return self._reduce("add", functions)

    def means(self, *functions: ChunkFunction) -> list[FragmentedArray]:
        """Returns `sums` divided by the row's length."""
        return [total * (1 / self.length) for total in self.sums(*functions)]

    def _reduce(self, op: str, functions: Sequence[ChunkFunction]) -> list[FragmentedArray]:
        place, plan = self._place, self._place.plan

        def in_thread(number: Any, so_far: Any) -> Any:
            chunk, mask = self.chunk(number), place.inside(number, check_rows=False)
            values = [place.or_else(function(chunk), _IDENTITY[op], mask) for function in functions]
            by_lane = [x.reshape((plan.shape[0], plan.unroll, plan.lanes, plan.vector)) for x in values]
            return [COMBINE[op](x, _own_element(y.reduce(op, (1, 3)))) for x, y in zip(so_far, by_lane, strict=True)]

        parts = place.over_chunks(in_thread, [mgpu.c(_IDENTITY[op], np.float32)] * len(functions))
        return [as_statistic(total) for total in self._exchange.combine(op, parts)]

    def store(self, matrix: Any, function: ChunkFunction) -> None:
        """Writes `function` of each element to this row of `matrix`."""

        def store_chunk(number: Any, _: None) -> None:
            values = function(self.chunk(number)).astype(matrix.type.element_type)
            values.store_untiled(self._place.window(matrix, number), mask=self._place.inside(number))

        self._place.over_chunks(store_chunk)

    def get(self, array: Any, *index: Any) -> Any:
        """Returns this row's scalar from an array that has an entry for each row."""
        return mgpu.memref_load(array, (mgpu.minimum(self._number, self._place.rows - 1), *index))

    def put(self, statistic: FragmentedArray, vector: Any) -> None:
        """Writes this row's entry of a vector."""
        is_first = (mgpu.thread_idx() % self._place.plan.threads_per_row == 0) & (mgpu.cluster_idx() == 0)
        with mgpu.when(is_first & (self._number < self._place.rows)):
            mgpu.memref_store(_own_element(statistic), vector, self._number)
