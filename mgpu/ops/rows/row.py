"""`Row`: what a row kernel's body sees. It hides where the row is held, and by whom."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import mgpu
from mgpu import FragmentedArray
from mgpu.ops.rows.exchange import COMBINE, Exchange
from mgpu.ops.rows.place import Edges, Place, or_else, over_chunks

_IDENTITY = {"add": 0.0, "max": -math.inf}


class Chunk:
    """Part of a row. Each operand is an attribute, in f32, and so is each element's `column`."""

    def __init__(self, fetch: Callable[[str], FragmentedArray]) -> None:
        self._fetch = functools.cache(fetch)

    def __getattr__(self, name: str) -> FragmentedArray:
        return self._fetch(name)


class Product(NamedTuple):
    """What a function that is summed may return in place of `left * right`. It saves an instruction and a rounding."""

    left: FragmentedArray
    right: FragmentedArray


def plus(total: FragmentedArray, term: FragmentedArray | Product) -> FragmentedArray:
    """Returns `total + term`."""
    return term.left.fma(term.right, total) if isinstance(term, Product) else total + term


def _fold_vectors(op: str, values: FragmentedArray | Product) -> FragmentedArray:
    """Returns one value for each vector of a chunk. A mask then costs one instruction for the whole vector."""
    if not isinstance(values, Product):
        return values.reduce(op, 2)
    first, *rest = (Product(*(x[:, :, element] for x in values)) for element in range(values.left.shape[2]))
    return functools.reduce(plus, rest, first.left * first.right)


ChunkFunction = Callable[[Chunk], Any]
# Gives the operand of that name, for the chunk of that number.
Fetch = Callable[[str, Any], FragmentedArray]


@dataclasses.dataclass(frozen=True)
class _Piece:
    place: Place | Edges
    fetch: Fetch

    def chunk(self, number: Any) -> Chunk:
        def attribute(name: str) -> FragmentedArray:
            return self.place.columns(number) if name == "column" else self.fetch(name, number).astype(np.float32)

        return Chunk(attribute)

    def fold(self, op: str, functions: Sequence[ChunkFunction], number: Any, so_far: Any) -> Any:
        """Combines what each function gives for this thread's elements of a chunk with its result so far."""
        plan, chunk, mask = self.place.plan, self.chunk(number), self.place.inside(number, check_rows=False)
        by_vector = [or_else(_fold_vectors(op, function(chunk)), mask, _IDENTITY[op]) for function in functions]
        by_lane = [x.reshape((plan.shape[0], plan.unroll, plan.lanes)) for x in by_vector]
        return [COMBINE[op](x, _own_element(y.reduce(op, 1))) for x, y in zip(so_far, by_lane, strict=True)]

    def store(self, matrix: Any, function: ChunkFunction, number: Any, _: None) -> None:
        self.place.store(function(self.chunk(number)).astype(matrix.type.element_type), matrix, number)


def as_statistic(value: Any) -> FragmentedArray:
    """Returns a row's f32 or i32 scalar as an array that combines with its chunks. No thread has parts of two rows."""
    return FragmentedArray.splat(value, (), is_signed=None if value.type == mgpu.dtype_to_ir_type(np.float32) else True)


def _own_element(array: FragmentedArray) -> Any:
    return mgpu.Scalar(array.slots().element(0))


def load_edges(place: Place, operands: Mapping[str, Any]) -> list[_Piece]:
    """Loads what a row has outside its place, if anything."""
    if not place.has_edges:
        return []
    edges = Edges(place)
    held = {name: edges.load(array, 0) for name, array in operands.items()}
    return [_Piece(edges, lambda name, _: held[name])]


class Row:
    """One row, for the threads that share it. Functions of a `Chunk` say what to compute from its elements."""

    def __init__(self, place: Place, fetch: Fetch, edges: Sequence[_Piece], exchange: Exchange) -> None:
        self._place, self._pieces, self._exchange = place, [_Piece(place, fetch), *edges], exchange
        self._number = place.first_row + mgpu.thread_idx() // place.plan.threads_per_row
        self.length, self.chunk = place.length, self._pieces[0].chunk

    def max(self, function: ChunkFunction) -> FragmentedArray:
        """Returns the largest value that `function` gives anywhere in the row."""
        return self._reduce("max", [function])[0]

    def sums(self, *functions: ChunkFunction) -> list[FragmentedArray]:
        """Returns the sum over the row of each of up to four functions. Together they cost one exchange."""
        return self._reduce("add", functions)

    def means(self, *functions: ChunkFunction) -> list[FragmentedArray]:
        """Returns `sums` divided by the row's length."""
        return [total * (1 / self.length) for total in self.sums(*functions)]

    def _reduce(self, op: str, functions: Sequence[ChunkFunction]) -> list[FragmentedArray]:
        parts = [mgpu.c(_IDENTITY[op], np.float32)] * len(functions)
        for piece in self._pieces:
            parts = over_chunks(piece.place.plan, functools.partial(piece.fold, op, functions), parts)
        return [as_statistic(total) for total in self._exchange.combine(op, parts)]

    def store(self, matrix: Any, function: ChunkFunction) -> None:
        """Writes `function` of each element to this row of `matrix`."""
        for piece in self._pieces:
            over_chunks(piece.place.plan, functools.partial(piece.store, matrix, function))

    def get(self, array: Any, *index: Any) -> Any:
        """Returns this row's scalar from an array that has an entry for each row."""
        return mgpu.memref_load(array, (mgpu.minimum(self._number, self._place.rows - 1), *index))

    def put(self, statistic: FragmentedArray, vector: Any) -> None:
        """Writes this row's entry of a vector."""
        is_first = (mgpu.thread_idx() % self._place.plan.threads_per_row == 0) & (self._place.part == 0)
        with mgpu.when(is_first & (self._number < self._place.rows)):
            mgpu.memref_store(_own_element(statistic), vector, self._number)
