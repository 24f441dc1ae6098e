"""Plans that take an array from one layout to any other, and that broadcast it."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mgpu.layouts.digits import Axis, Digit, Layout, Straddle, Table, offsets, row_major_strides
from mgpu.layouts.exchange import Exchange, route, stays_in_warps
from mgpu.layouts.memory import Memory
from mgpu.layouts.staging import Scratch, ScratchTooSmall, Staging, first_round_slots, stage
from mgpu.layouts.transfer import plan_transfer

ConvertPlan = Exchange | Staging
NO_SCRATCH = Scratch(0)


@functools.lru_cache(maxsize=4096)
def plan_convert(
    source: Layout, target: Layout, element_bits: int, scratch: Scratch = NO_SCRATCH, what: str = "This conversion"
) -> ConvertPlan:
    """Returns the cheapest conversion: register moves, then shuffles, and shared memory only across warps."""
    if source.shape != target.shape:
        raise ValueError(f"Cannot convert between layouts of shapes {source.shape} and {target.shape}.")
    if source.is_uniform:
        return Exchange(np.zeros((1, 1), np.int64), (), (0,) * target.slots, _column(target.slots), element_bits)
    if target.count(Axis.UNIFORM) > 1:
        raise ValueError("Only an array whose elements are known to be equal has a splat layout. Choose another.")
    shared = _shared_digits(source, target)
    held, wanted = np.array(first_round_slots(source, shared)), np.array(first_round_slots(target, shared))
    held_table, wanted_table = source.table[:, held], target.table[:, wanted]
    if not stays_in_warps(held_table, wanted_table):
        return stage(source, target, shared, element_bits, scratch, what)
    together = offsets(shared)
    inputs = source.slots_at(source.slot_offsets[held, None] + together)
    outputs = target.slots_at(target.slot_offsets[wanted, None] + together)
    return Exchange(inputs, *route(held_table, wanted_table), outputs, element_bits)


def _column(count: int) -> Table:
    return np.arange(count)[:, None]


def _shared_digits(source: Layout, target: Layout) -> list[Digit]:
    """Returns the parts of the flat index that stay within a thread in both layouts, in the source's slot order."""
    shared = []
    for ours in source.along(Axis.ELEMENT, Axis.REGISTER):
        for theirs in sorted(target.along(Axis.ELEMENT, Axis.REGISTER), key=lambda digit: digit.stride):
            start, end = math.lcm(ours.stride, theirs.stride), math.gcd(ours.end, theirs.end)
            if end > start and end % start == 0:
                shared.append(Digit(end // start, Axis.REGISTER, start))
    return shared


@functools.lru_cache(maxsize=4096)
def plan_broadcast(
    source: Layout, target: Layout, dimensions: tuple[int, ...], element_bits: int, scratch: Scratch = NO_SCRATCH
) -> tuple[ConvertPlan, Table]:
    """Plans a broadcast in which source dimension i becomes `dimensions[i]`.

    Returns a conversion that brings each thread what it needs, and which slot of that each target slot copies.
    """
    strides = [0] * target.rank
    for dim, size, stride in zip(dimensions, source.shape, row_major_strides(source.shape), strict=True):
        strides[dim] = stride if size > 1 else 0
    in_source = Memory(Memory.digits_of(target.shape, strides), 1, True)
    try:
        needed = target.reduce([dim for dim, stride in enumerate(strides) if not stride])
    except Straddle:
        return _broadcast_by_table(source, target, strides, element_bits, scratch), np.arange(target.slots)
    needed = Layout(source.shape, needed.digits)
    plan = plan_convert(source, needed, element_bits, scratch, "This broadcast")
    return plan, needed.slots_at(in_source.offsets(target.slot_offsets))


def _broadcast_by_table(
    source: Layout, target: Layout, strides: Sequence[int], element_bits: int, scratch: Scratch
) -> ConvertPlan:
    """Handles a target whose threads lie across the broadcast dimensions' edges."""
    digits = Memory.digits_of(target.shape, strides)
    wanted = Memory(digits, 1, True).offsets(target.table)
    if stays_in_warps(source.table, wanted):
        return Exchange(_column(source.slots), *route(source.table, wanted), _column(target.slots), element_bits)
    bits = max(8, element_bits)
    needed = source.size * bits // 8
    if needed > scratch.size_bytes:
        raise ScratchTooSmall("This broadcast", needed, needed, scratch.size_bytes)
    store = Memory(((source.size, 1),), bits, True, alignment_bits=scratch.alignment_bits)
    load = Memory(digits, bits, True, alignment_bits=scratch.alignment_bits)
    plans = plan_transfer(source, store), plan_transfer(target, load)
    return Staging(source, target, store, load, *plans, offsets(()), needed)
