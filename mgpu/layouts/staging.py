"""Moving elements between warps, through shared memory."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from mgpu.layouts.digits import Layout
from mgpu.layouts.matrices import MatrixShape
from mgpu.layouts.memory import CHUNK_BITS, LINE_BITS, NO_SWIZZLE, Memory
from mgpu.layouts.radix import Axis, Digit, Straddle, Table, offsets, prime_digits, split_digits
from mgpu.layouts.transfer import TransferPlan, plan_transfer

BARRIER_COST = 24


@dataclasses.dataclass(frozen=True)
class Scratch:
    """The shared memory that a plan may use, and the matrix instructions that the target has for it."""

    size_bytes: int
    alignment_bits: int = 8 * LINE_BITS
    loads: tuple[MatrixShape, ...] = ()
    stores: tuple[MatrixShape, ...] = ()


class ScratchTooSmall(ValueError):
    """Elements must cross warps, and the shared memory given for that is missing or too small."""

    def __init__(self, what: str, whole_bytes: int, least_bytes: int, given_bytes: int) -> None:
        in_rounds = f" (or as few as {least_bytes}, in several rounds)" if least_bytes < whole_bytes else ""
        given = f", and has {given_bytes}" if given_bytes else ""
        self.cause = f"{what} moves elements between warps, so it needs {whole_bytes} bytes of shared memory"
        self.cause += f"{in_rounds}{given}."
        super().__init__(f"{self.cause} Pass a buffer of that size as scratch=.")
        self.whole_bytes, self.least_bytes = whole_bytes, least_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Staging:
    """Rounds of store, barrier, load, barrier.

    `store` and `load` name the first round's slots. Each later round moves the elements that lie one of
    `round_offsets` further along the flat index, through the same bytes.
    """

    source: Layout
    target: Layout
    store_memory: Memory
    load_memory: Memory
    store: TransferPlan
    load: TransferPlan
    round_offsets: Table
    scratch_bytes: int

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends."""
        return len(self.round_offsets) * (self.store.cost + self.load.cost + 2 * BARRIER_COST)


def stage(source: Layout, target: Layout, shared: Sequence[Digit], bits: int, scratch: Scratch, what: str) -> Staging:
    """Plans the trip. `shared` are the digits that are within a thread in both layouts."""
    factors = sorted((factor for digit in shared for factor in prime_digits(digit)), key=lambda d: d.stride)
    if math.gcd(math.prod(digit.size for digit in factors), 8) * bits < 8:
        bits = 8  # Two threads must not store to one byte.
    whole = source.size * bits // 8
    peeled: list[Digit] = []
    while (needed := whole // math.prod(digit.size for digit in peeled)) > scratch.size_bytes:
        if not factors or math.gcd(math.prod(digit.size for digit in factors[:-1]), 8) * bits < 8:
            raise ScratchTooSmall(what, whole, needed, scratch.size_bytes)
        peeled.append(factors.pop())
    can_swizzle = scratch.alignment_bits >= LINE_BITS and needed * 8 % LINE_BITS == 0
    plans = []
    for order in _storage_orders(source, target, factors, peeled, bits):
        for swizzle in (NO_SWIZZLE, 128) if can_swizzle else (NO_SWIZZLE,):
            memory = Memory(_memory_digits(order, peeled), bits, True, swizzle, scratch.alignment_bits)
            stores = () if source.has_replicas else scratch.stores
            store = plan_transfer(source, memory, matrices=stores, slots=first_round_slots(source, peeled))
            load = plan_transfer(target, memory, matrices=scratch.loads, slots=first_round_slots(target, peeled))
            if len(store.accesses[0].slots) * bits >= 8:
                plans.append(Staging(source, target, memory, memory, store, load, offsets(peeled), needed))
    return min(plans, key=lambda plan: plan.cost)


def first_round_slots(layout: Layout, digits: Sequence[Digit]) -> tuple[int, ...]:
    """Returns the slots at which all these in-thread digits are zero."""
    is_first = np.ones(layout.slots, bool)
    for digit in digits:
        is_first &= layout.slot_offsets // digit.stride % digit.size == 0
    return tuple(np.flatnonzero(is_first).tolist())


def _storage_orders(
    source: Layout, target: Layout, shared: list[Digit], peeled: list[Digit], bits: int
) -> Iterator[list[Digit]]:
    """Yields orders, fastest first, in which the digits of the flat index might be laid out in scratch."""

    def split(digits: Sequence[Digit]) -> list[Digit]:
        edges = [edge for digit in (*digits, *shared, *peeled) if digit.stride for edge in (digit.stride, digit.end)]
        return list(split_digits([Digit(source.size, Axis.REGISTER, 1)], edges))

    vector = [digit.stride for digit in shared if digit.size == 2][: (CHUNK_BITS // bits).bit_length() - 1]
    yield split(())
    yield _leading(split(()), vector)
    for first, second in ((source, target), (target, source)):
        # Eight lanes of one side fill a line. Eight of the other take a line each, which the swizzle then spreads.
        lanes = [bit for layout in (first, second) for bit in layout.thread_bits()[:5] if bit.stride]
        wanted = vector + [
            bit.stride for bit in first.thread_bits()[: max(3, 10 - bits.bit_length() + 1 - len(vector))]
        ]
        try:
            yield _leading(split(lanes), wanted + [bit.stride for bit in second.thread_bits()[:5]])
        except Straddle:
            return


def _leading(digits: list[Digit], strides: list[int]) -> list[Digit]:
    return sorted(digits, key=lambda digit: strides.index(digit.stride) if digit.stride in strides else len(strides))


def _memory_digits(order: list[Digit], peeled: list[Digit]) -> tuple[tuple[int, int], ...]:
    gone, placed, step = {digit.stride for digit in peeled}, {}, 1
    for digit in order:
        placed[digit] = 0 if digit.stride in gone else step
        step *= 1 if digit.stride in gone else digit.size
    slowest_first = sorted(order, key=lambda digit: -digit.stride)
    return Memory.digits_of([digit.size for digit in slowest_first], [placed[digit] for digit in slowest_first])
