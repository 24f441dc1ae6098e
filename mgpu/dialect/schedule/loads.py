"""Which loads go through shared memory, by what means, and who starts them."""

import collections
import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

from mgpu.dialect import tiles
from mgpu.dialect.block_ops import DOT, DROPPED, LOAD, STORE, Access
from mgpu.dialect.schedule.body import Body, Slice, ancestors
from mgpu.dialect.schedule.intervals import Intervals
from mgpu.dialect.schedule.units import Buffer
from mgpu.ir import errors, locations, types
from mgpu.ir.bindings import Operation, Value, ir, scf
from mgpu.ir.program import Schedule
from mgpu.lang.copies.tma.descriptors import BOX_ALIGNMENT_BITS, UNIT_BITS
from mgpu.lang.copies.tma.options import map_data_type
from mgpu.lang.copies.tma.plan import plan_boxes
from mgpu.lang.copies.tma.region import region_of
from mgpu.lang.core.divisibility import known_divisor
from mgpu.lang.core.scalars import condition
from mgpu.lang.core.typed import dtype_of
from mgpu.lang.memory.addresses import element_bits, origin_of
from mgpu.lang.memory.indexing import DynamicSlice, ds
from mgpu.lang.memory.transforms import TileTransform

# A producer runs ahead of the consumers as far as the ring lets it. Consumers start a load some steps "ahead" of its
# use, or else "in place", where the body has it.
Issuer = Literal["producer", "ahead", "in place"]


@dataclasses.dataclass(eq=False)
class Slot:
    """Loads that fill one slot of a ring together. `why` explains what is not by TMA, or does not run ahead."""

    loads: list[Operation]
    method: Literal["tma", "cp.async"]
    issuer: Issuer
    why: list[str]
    # What the addresses are computed from in each step of the loop, for an issuer that runs ahead.
    addresses: Slice | None = None


def why_not_staged(body: Body, options: Schedule, only_operands: bool) -> dict[Operation, str]:
    """Returns each load of a tile with the reason that it goes straight to registers, or "" if it does not."""
    indices = Slice(body).add(values=(x for op in (*body.loads, *body.stores) for x in Access.of(op).starts))

    def reason(op: Operation) -> str:
        shape, element = Access.of(op).shape, op.result.type.element_type
        is_operand = any(use.op.name == DOT.name and use.position < 2 for use in body.uses[op.result])
        is_repeated = any(x.name in tiles.LOOPS for x in ancestors(op))
        size = Buffer(shape, dtype_of(element)).size_bytes
        reasons = {
            'loads="direct" asks for that': options.loads == "direct",
            f"{body.program.target.name} has no asynchronous copies": "mbarrier" not in body.program.target.features,
            "the kernel may also write this array": origin_of(op.operands[0]).root in body.written,
            "it runs once, and no product takes it": not (is_operand or is_repeated),
            "an address depends on it": op in indices.ops and not is_operand,
            "it has more than two dimensions": len(shape) > 2,
            "it holds bools": element == types.integer(1),
            f"its {size} bytes are not a multiple of {BOX_ALIGNMENT_BITS // 8}": 8 * size % BOX_ALIGNMENT_BITS,
            "shared memory has no room for it": only_operands and not is_operand,
        }
        return next((text for text, holds in reasons.items() if holds), "")

    return {op: reason(op) for op in body.loads if Access.of(op).shape}


def tma_slice(starts: Sequence[Value], lengths: Sequence[int]) -> tuple[Value | DynamicSlice, ...]:
    """Returns a window as `async_copy` takes it."""
    return tuple(start if n == DROPPED else ds(start, n) for start, n in zip(starts, lengths, strict=True))


def tma_transforms(buffer: Buffer) -> list[TileTransform]:
    """Returns the transforms that make a window into a buffer's shape."""
    return [TileTransform(buffer.panel)] if buffer.panel else []


@contextlib.contextmanager
def _discarded(before: Operation) -> Iterator[None]:
    with ir.InsertionPoint(before):
        trial = scf.IfOp(condition(True))
    try:
        with ir.InsertionPoint(trial.then_block):
            yield
    finally:
        trial.erase()


def why_not_tma(body: Body, op: Operation, buffer: Buffer) -> str:
    """Returns why TMA cannot move a load's or a store's window, in pieces that fill `buffer`, or "" if it can."""
    access, intervals = Access.of(op), Intervals.of_grid(body.program.grid)
    if "tma" not in body.program.target.features:
        return f"{body.program.target.name} has no TMA"
    if access.rows is not None:
        return "it names its rows one by one"
    last, bits = access.kept[-1], element_bits(access.array)
    if known_divisor(access.starts[last]) * bits % UNIT_BITS or access.array.type.shape[last] * bits % UNIT_BITS:
        return "its rows are not known to start and end on multiples of 16 bytes"
    spans = [intervals.of(start) for start in access.starts]
    if any(x.least < -(1 << 31) or x.most >= 1 << 31 for x in spans):
        return "an index may not fit 32 bits"
    if op.name == STORE.name and any(x.least < 0 for x in spans):
        return "an index may be negative"
    sizes = iter(buffer.shape)
    index = tma_slice(access.starts, [n if n == DROPPED else next(sizes) for n in access.lengths])
    try:
        with _discarded(op):
            region = region_of(access.array, None, index, tma_transforms(buffer))
            plan_boxes(region, buffer.swizzle * bool(buffer.panel), map_data_type(access.array.type.element_type, None))
    except ValueError as error:
        return str(error).split(". ")[0]
    return ""


def _blame(op: Operation) -> str:
    return f"{op.name.removeprefix('mgpu.')} at {locations.source_line(op.location)}"


def _obstacle(body: Body, needed: Slice, load: Operation, staged: Collection[Value] | None) -> str:
    """Returns what keeps some ops from being run early. Tiles are allowed if `staged` lists those in rings."""
    for op in sorted(needed.ops - {load}, key=body.position.__getitem__, reverse=True):
        has_tiles = any(x in body.tiles for x in (*op.operands, *op.results) if x in needed.values)
        if op.name == LOAD.name:
            can_run = origin_of(op.operands[0]).root not in body.written and op.result not in (staged or ())
        else:
            is_control = bool(len(op.regions)) or op.name in tiles.TERMINATORS
            can_run = op.name != DOT.name and (is_control or body.is_pure(op))
        if not can_run or (has_tiles and (staged is None or len(op.regions))):
            return f"the {_blame(op)}"
    return ""


def is_known_from_the_start(body: Body, load: Operation) -> bool:
    """Returns whether a load's address takes only scalar arithmetic, on block indices and values read from inputs."""
    needed = Slice(body).add([load])
    return not any(len(op.regions) for op in needed.ops) and not _obstacle(body, needed, load, None)


def _slot_for(body: Body, op: Operation, options: Schedule, buffers: Mapping[Value, Buffer], producer: bool) -> Slot:
    refusal = (
        'loads="cp.async" asks for that' if options.loads == "cp.async" else why_not_tma(body, op, buffers[op.result])
    )
    if refusal and options.loads == "tma":
        with errors.errors_at(op):
            raise ValueError(f"TMA cannot make this load: {refusal}. Leave out `loads`.")
    slot = Slot([op], "cp.async" if refusal else "tma", "in place", [f"not by TMA: {refusal}"] if refusal else [])
    if producer and not refusal:
        if not (obstacle := _obstacle(body, Slice(body).add([op]), op, None)):
            return dataclasses.replace(slot, issuer="producer")
        slot.why.append(f"not by the producer: its address, or whether it runs, depends on {obstacle}")
    loop = op.parent.operation
    if loop.name != "scf.for":
        is_repeated = any(x.name in tiles.LOOPS for x in ancestors(op))
        slot.why += ["not ahead of its use: it lies in a branch or a while_loop"] if is_repeated else []
        return slot
    addresses = Slice(body, lambda other: loop not in ancestors(other)).add([op])
    is_carried = any(x in addresses.values for x in list(op.block.arguments)[1:])
    if obstacle := "a value that the loop carries" if is_carried else _obstacle(body, addresses, op, buffers):
        slot.why.append(f"not ahead of its use: its address depends on {obstacle}")
        return slot
    return dataclasses.replace(slot, issuer="ahead", addresses=addresses)


def choose_slots(
    body: Body, options: Schedule, buffers: Mapping[Value, Buffer], wants_producer: bool
) -> dict[Operation, Slot]:
    """Returns the slot of each load that has a buffer. Two that only one product uses share a slot."""
    slots: dict[Operation, Slot] = {}
    partners: dict[object, list[Slot]] = collections.defaultdict(list)
    for op in (op for op in body.loads if op.result in buffers):
        slot = slots[op] = _slot_for(body, op, options, buffers, wants_producer)
        (user, *others) = {use.op for use in body.uses[op.result]}
        if not others and user.name == DOT.name and user.block == op.block:
            alike = partners[user, slot.method, slot.issuer]
            alike.append(slot)
            if slot is not (first := alike[0]):
                first.loads.append(op)
                first.why += [why for why in slot.why if why not in first.why]
                if first.addresses is not None:
                    first.addresses.add([op])
                slots[op] = first
    return slots
