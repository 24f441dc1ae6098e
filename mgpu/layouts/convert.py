"""Plans that take an array from one layout to any other, and that broadcast it."""

import dataclasses
import functools
import math

import numpy as np

from mgpu.layouts.digits import Layout
from mgpu.layouts.exchange import Exchange, route, stays_in_warps
from mgpu.layouts.groups import WARPGROUP, ThreadGroup
from mgpu.layouts.memory import Memory
from mgpu.layouts.radix import Axis, Digit, Straddle, Table, offsets, row_major_strides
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
    if source.is_uniform and reaches(source.threads, target.threads):
        return Exchange(np.zeros((1, 1), np.int64), (), (0,) * target.slots, _column(target.slots), element_bits)
    if target.count(Axis.UNIFORM) > 1:
        raise ValueError("Only an array whose elements are known to be equal has a splat layout. Choose another.")
    shared = _shared_digits(source, target)
    held, wanted = np.array(first_round_slots(source, shared)), np.array(first_round_slots(target, shared))
    held_table, wanted_table = _by_lane(source, source.table[:, held], target, target.table[:, wanted])
    if not stays_in_warps(held_table, wanted_table):
        return stage(source, target, shared, element_bits, scratch, what)
    inputs, outputs = held[:, None], wanted[:, None]
    if shared:
        inputs = source.slots_at(source.slot_offsets[inputs] + offsets(shared))
        outputs = target.slots_at(target.slot_offsets[outputs] + offsets(shared))
    return Exchange(inputs, *route(held_table, wanted_table), outputs, element_bits, source.threads | target.threads)


def reaches(holders: ThreadGroup, threads: ThreadGroup) -> bool:
    """Returns whether a uniform array of one group is also in the threads of another. A splat is everywhere."""
    return holders in (WARPGROUP, threads) or holders.covers(threads)


def _by_lane(source: Layout, held: Table, target: Layout, wanted: Table) -> tuple[Table, Table]:
    """Gives what two layouts' threads hold and want a row for each lane of the warps that they lie in."""
    warps = (source.threads | target.threads).warps
    return source.threads.by_lane(held, warps, source.size), target.threads.by_lane(wanted, warps, source.size)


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
    in_source = Memory(Memory.digits_of(target.shape, strides), 1, True)  # Its offsets are the source's flat indices.
    added = [dim for dim, stride in enumerate(strides) if not stride]
    try:
        target.drop(added)
    except Straddle:
        return _broadcast_by_table(source, target, in_source, element_bits, scratch), np.arange(target.slots)
    needed = dataclasses.replace(target.reduce(added), shape=source.shape)
    plan = plan_convert(source, needed, element_bits, scratch, "This broadcast")
    return plan, needed.slots_at(in_source.offsets(target.slot_offsets))


def _broadcast_by_table(
    source: Layout, target: Layout, in_source: Memory, element_bits: int, scratch: Scratch
) -> ConvertPlan:
    """Handles a target that has no digits, or whose threads lie across the broadcast dimensions' edges."""
    elements = np.where(target.table < 0, -1, in_source.offsets(target.dense_table))
    held, wanted = _by_lane(source, source.table, target, elements)
    if stays_in_warps(held, wanted):
        threads = source.threads | target.threads
        return Exchange(_column(source.slots), *route(held, wanted), _column(target.slots), element_bits, threads)
    bits = max(8, element_bits)
    needed = source.size * bits // 8
    if needed > scratch.size_bytes:
        raise ScratchTooSmall("This broadcast", needed, needed, scratch.size_bytes)
    store = Memory(((source.size, 1),), bits, True, alignment_bits=scratch.alignment_bits)
    load = Memory(in_source.digits, bits, True, alignment_bits=scratch.alignment_bits)
    plans = plan_transfer(source, store), plan_transfer(target, load)
    return Staging(source, target, store, load, *plans, offsets(()), needed)
