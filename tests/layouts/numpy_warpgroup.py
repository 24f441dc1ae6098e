"""Runs plans on a [thread, slot] array, as a warpgroup would."""

import numpy as np

from mgpu.layouts.exchange import Exchange, Select

THREADS = np.arange(128)
UNWRITTEN = -7


def addresses(plan, memory):
    """Returns the [thread, slot] that each address moves, as (threads, slots, bit addresses)."""
    moved = []
    for number, access in enumerate(plan.accesses):
        starts = memory.swizzled(plan.bases[access.base] + access.offset)
        slots = np.tile(access.slots, (128, 1))
        if plan.stagger_bit is not None:
            slots[THREADS >> plan.stagger_bit & 1 == 1] = plan.accesses[number ^ 1].slots
        if plan.matrix is None:
            width = len(access.slots) * memory.element_bits
            assert width <= min(128, memory.alignment_bits) and not (starts % width).any()
            where = starts[:, None] + np.arange(len(access.slots)) * memory.element_bits
        else:
            assert not (starts % 128).any()
            row, column = plan.matrix.fragment(memory.element_bits)
            count = len(access.slots) // row.shape[1]
            lanes = np.tile(np.hstack([row + plan.matrix.rows * i for i in range(count)]), (4, 1))
            where = starts[THREADS[:, None] // 32 * 32 + lanes] + np.tile(column, (4, count))
        moved.append((np.broadcast_to(THREADS[:, None], slots.shape), slots, where))
    return [np.hstack(part) for part in zip(*moved, strict=True)]


def convert(plan, registers, target_slots):
    result = np.full((128, target_slots), UNWRITTEN)
    if isinstance(plan, Exchange):
        values = [registers[:, row] for row in plan.inputs]
        for step in plan.steps:
            if isinstance(step, Select):
                values.append(np.where(THREADS[:, None] >> step.bit & 1, values[step.if_set], values[step.if_clear]))
            else:
                values.append(values[step.source][THREADS // 32 * 32 + step.lanes])
        for row, value in zip(plan.outputs, plan.results, strict=True):
            result[:, row] = values[value]
        return result
    bits = plan.store_memory.element_bits
    for offset in plan.round_offsets:
        scratch = np.full(plan.scratch_bytes * 8 // bits, UNWRITTEN)
        threads, slots, where = addresses(plan.store, plan.store_memory)
        scratch[where // bits] = registers[threads, plan.source.slots_at(plan.source.slot_offsets[slots] + offset)]
        threads, slots, where = addresses(plan.load, plan.load_memory)
        result[threads, plan.target.slots_at(plan.target.slot_offsets[slots] + offset)] = scratch[where // bits]
    return result
