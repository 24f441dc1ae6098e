"""Fetching into the L2 cache, as a block starts, the tiles that it will load straight into registers later.

To move such a load up is no use. ptxas moves it down again to save registers, and the block waits for memory twice.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mgpu.dialect import tile_ops, tiles
from mgpu.dialect.block_ops import DOT, DROPPED, Access
from mgpu.dialect.schedule import loads
from mgpu.dialect.schedule.body import Body, Slice
from mgpu.dialect.schedule.replay import Replay
from mgpu.dialect.schedule.sharing import REDUCTION
from mgpu.ir import instructions as lane
from mgpu.ir import types
from mgpu.ir.attributes import read
from mgpu.ir.bindings import Operation, Value
from mgpu.ir.values import getelementptr
from mgpu.lang.array.windows import Window
from mgpu.lang.core.scalars import Scalar, all_of
from mgpu.lang.core.threads import thread_idx
from mgpu.lang.memory.addresses import element_bits, origin_of, ref_strides
from mgpu.layouts.arithmetic import ceil_div

_LINE_BITS = 1024
# The tiles of a whole wave of blocks must stay in the cache until they are used.
_MOST_LINES = 1024
_SLOW = frozenset({*tiles.LOOPS, DOT.name, REDUCTION, tile_ops.SCAN.name})


def _lines(op: Operation) -> tuple[int, ...]:
    """Returns a load's lengths, with the last counted in cache lines."""
    access = Access.of(op)
    *leading, last = map(abs, read(op, "limits", access.lengths))
    return *leading, ceil_div(last * element_bits(access.array), _LINE_BITS)


def choose_prefetches(body: Body, why_direct: Mapping[Operation, str]) -> list[Operation]:
    """Returns the direct loads that the first loop, product or reduction does not need, if they can be foreseen."""
    if (first := next((op for op in body.ops if op.name in _SLOW), None)) is None:
        return []
    needed, found, room = Slice(body).add([first, *body.inside(first)]), [], _MOST_LINES
    if not body.dots:  # Such a kernel is bound by memory, which a large late load keeps busy by itself.
        room = min(room, sum(math.prod(_lines(op)) for op in why_direct if op in needed.ops) // 4)
    for op in (op for op, why in why_direct.items() if why and op.block == body.block and op not in needed.ops):
        access, lines = Access.of(op), math.prod(_lines(op))
        # What every block loads is in the cache already.
        is_own = any(x in varying for varying in body.depends_on_block for x in op.operands)
        is_plain = origin_of(access.array).root not in body.written and ref_strides(access.array)[-1] == 1
        if is_own and is_plain and lines <= room and loads.is_known_from_the_start(body, op):
            found.append(op)
            room -= lines
    return found


class Prefetcher(Replay):
    """Computes the addresses of some loads. The first `threads` threads then share out the lines."""

    def __init__(
        self, body: Body, ops: Sequence[Operation], threads: int, arrays: Sequence[Value], coordinates: Sequence[Scalar]
    ) -> None:
        super().__init__(body, Slice(body).add(ops), arrays, coordinates)
        self._ops, self._threads = ops, threads

    def statement(self, op: Operation) -> None:
        if op not in self._ops:
            super().statement(op)
            return
        access, counts = Access.of(op, [self.values[x] for x in op.operands]), _lines(op)
        dropped, bits = [n == DROPPED for n in access.lengths], element_bits(access.array)
        window = Window(access.array, access.starts, list(map(abs, access.lengths)), dropped)
        pointer, strides = window.view().pointer, ref_strides(access.array)
        for first in range(0, math.prod(counts), self._threads):
            rest, place = (thread_idx() + first).astype(np.uint32), {}
            for dim in reversed(range(len(counts))):
                rest, index = divmod(rest, counts[dim])
                place[dim] = index.astype(np.int64) * (_LINE_BITS // bits if dim == len(counts) - 1 else 1)
            offset = sum(place[dim] * (stride * bits) for dim, stride in enumerate(strides)) // 8
            line = getelementptr(pointer, [offset], types.integer(8))
            lane.PREFETCH(line, predicate=all_of(rest == 0, window.holds(place)))
