"""Emitting conversion plans: selects and shuffles, or a trip through shared memory."""

import math

import numpy as np

from mgpu.ir import ptx, types
from mgpu.ir.bindings import Value, arith
from mgpu.ir.values import bitcast, memref_ptr
from mgpu.lang.addresses import element_bits, is_smem_ref, known_alignment
from mgpu.lang.array import accesses
from mgpu.lang.array.addressing import Addresses, load_matrices, store_matrices
from mgpu.lang.array.packed_integers import resize_packed
from mgpu.lang.array.slots import Slots, from_words, like, words_of
from mgpu.lang.array.thread_values import has_bits, per_thread
from mgpu.lang.refs import is_contiguous
from mgpu.lang.threads import warpgroup_barrier
from mgpu.layouts.convert import NO_SCRATCH, ConvertPlan
from mgpu.layouts.digits import WARP_SIZE, Layout, Table
from mgpu.layouts.exchange import Exchange, Select
from mgpu.layouts.staging import Scratch, Staging


def describe_scratch(scratch: Value | None) -> Scratch:
    """Returns what plans need to know about a scratch buffer."""
    if scratch is None:
        return NO_SCRATCH
    if not is_smem_ref(scratch) or not is_contiguous(scratch):
        raise ValueError("`scratch` must be contiguous shared memory. Its shape and element type do not matter.")
    size_bytes = math.prod(scratch.type.shape) * element_bits(scratch) // 8
    return Scratch(size_bytes, known_alignment(scratch), load_matrices(), store_matrices())


def plan_bits(slots: Slots) -> int:
    """Returns the width in which elements travel: a bool takes a byte."""
    bits = types.bitwidth(slots.element_type)
    return 8 if bits == 1 else bits


def run(plan: ConvertPlan, source: Slots, scratch: Value | None) -> Slots:
    """Carries out a conversion, and returns the target's slots."""
    if isinstance(plan, Exchange):
        return _exchange(plan, source)
    if plan.store_memory.alignment_bits < plan.store_memory.element_bits:
        raise ValueError(f"`scratch` is not aligned for {source.element_type} elements. Slice it at a rounder offset.")
    return _stage(plan, source, memref_ptr(scratch))


def widened(vector: Value, bits: int) -> Value:
    """Pads each element with zeros to the width in which it travels."""
    old = types.bitwidth(vector.type.element_type)
    return vector if old == bits else resize_packed(bitcast(vector, like(vector, types.integer(old))), bits)


def narrowed(vector: Value, source: Slots) -> Value:
    """Inverts `widened`."""
    bits = types.bitwidth(source.element_type)
    if vector.type.element_type == source.element_type:
        return vector
    return bitcast(resize_packed(vector, bits), like(vector, source.element_type))


def shuffle(word: Value, mode: str, lane: Value | int) -> Value:
    """Returns a word as another lane has it: lane `lane` in mode "idx", or this lane XOR `lane` in mode "bfly"."""
    operand, operands = (lane, ()) if isinstance(lane, int) else ("$2", (lane,))
    return ptx.emit(f"shfl.sync.{mode}.b32 $0, $1, {operand}, 31, -1;", word, *operands, results=[word.type])[0]


def _shuffle_source(lanes: Table) -> tuple[str, Value | int]:
    distances = lanes ^ np.arange(len(lanes)) % WARP_SIZE
    if (distances == distances[0]).all():
        return "bfly", int(distances[0])
    return "idx", per_thread(lanes, types.integer(32))


def _exchange(plan: Exchange, source: Slots) -> Slots:
    if not plan.steps:
        return source.renumbered(plan.outputs.ravel().tolist(), plan.inputs[list(plan.results)].ravel().tolist())
    controls = [has_bits(1 << s.bit) if isinstance(s, Select) else _shuffle_source(s.lanes) for s in plan.steps]
    pieces, order = [], []
    together = max(1, 32 // plan.element_bits)
    for start in range(0, plan.inputs.shape[1], together):
        columns = slice(start, start + together)
        vectors = [widened(source.take(row), plan.element_bits) for row in plan.inputs[:, columns].tolist()]
        values = [words_of(vector) for vector in vectors]
        for step, control in zip(plan.steps, controls, strict=True):
            if isinstance(step, Select):
                pairs = zip(values[step.if_set], values[step.if_clear], strict=True)
                values.append([arith.select(control, x, y) for x, y in pairs])
            else:
                values.append([shuffle(word, *control) for word in values[step.source]])
        pieces += [narrowed(from_words(values[result], vectors[0].type), source) for result in plan.results]
        order += plan.outputs[:, columns].ravel().tolist()
    return Slots(pieces, order)


def _later_slots(layout: Layout, slots: tuple[int, ...], offset: int) -> list[int]:
    return list(layout.slots_at(layout.slot_offsets[list(slots)] + offset).tolist() if offset else slots)


def _stage(plan: Staging, source: Slots, pointer: Value) -> Slots:
    bits = plan.store_memory.element_bits
    stored = source.element_type if bits == types.bitwidth(source.element_type) else types.integer(bits)
    stores = Addresses(pointer, plan.store_memory, plan.source, plan.store)
    loads = Addresses(pointer, plan.load_memory, plan.target, plan.load)
    write = accesses.plain_writer(bool(plan.source.replica_mask))
    pieces, order = [], []
    for offset in plan.round_offsets.tolist():
        groups = [_later_slots(plan.source, access.slots, offset) for access in plan.store.accesses]
        accesses.store(plan.store, stores, [widened(source.take(group), bits) for group in groups], write)
        warpgroup_barrier()
        pieces += [narrowed(vector, source) for vector in accesses.load(plan.load, loads, stored)]
        order += [slot for access in plan.load.accesses for slot in _later_slots(plan.target, access.slots, offset)]
        warpgroup_barrier()  # The scratch is free again on return.
    return Slots(pieces, order)
