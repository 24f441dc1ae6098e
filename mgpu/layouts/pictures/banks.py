"""The picture of a transfer to or from shared memory: each element's bank, and the passes of one instruction."""

import collections
from collections.abc import Sequence

import numpy as np

from mgpu.layouts.digits import Layout
from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.memory import BANK_BITS, CHUNK_BITS, LINE_BITS, Memory, lanes_in_a_pass
from mgpu.layouts.naming import describe, shape_text
from mgpu.layouts.pictures.elements import cropping, element_panel
from mgpu.layouts.pictures.picture import Cell, Panel, Picture, pastel
from mgpu.layouts.radix import Table
from mgpu.layouts.transfer import Access, TransferPlan, plan_transfer

_BANKS = LINE_BITS // BANK_BITS
_IDLE, _SERVED, _CONFLICT = "#f3f5f7", pastel(0.36, 2), pastel(0.0, 2)


def describe_transfer(plan: TransferPlan, memory: Memory, is_store: bool) -> str:
    """Says which instructions a warp issues, and what conflicts they meet."""
    name = f"{'stores' if is_store else 'loads'} of {len(plan.accesses[0].slots) * memory.element_bits} bits"
    if plan.matrix:
        name = ("stmatrix" if is_store else "ldmatrix") + ".trans" * bool(plan.matrix.transposed_bits)
    staggered = "" if plan.stagger_bit is None else ", staggered across lanes,"
    return f"{len(plan.accesses)} {name}{staggered} in {plan.passes} passes, with {plan.bank_conflicts}"


def _addresses(plan: TransferPlan, access: Access, memory: Memory) -> tuple[Table, int]:
    """Returns the offsets that the first warp's lanes give, and the bits that move at each."""
    offsets, bits = plan.bases[access.base][:WARP_SIZE] + access.offset, len(access.slots) * memory.element_bits
    return (offsets[: bits * WARP_SIZE // CHUNK_BITS], CHUNK_BITS) if plan.matrix else (offsets, bits)


def _passes(offsets: Table, bits: int, memory: Memory) -> Panel:
    unit_bits, together = max(bits, BANK_BITS), lanes_in_a_pass(bits)
    span, units = unit_bits // BANK_BITS, (memory.swizzled(offsets) // unit_bits).tolist()
    rows = []
    for first in range(0, len(units), together):
        # Lanes that want the same words are served at once.
        queues: list[dict[int, list[int]]] = [collections.defaultdict(list) for _ in range(_BANKS // span)]
        for lane, unit in enumerate(units[first : first + together], first):
            queues[unit % len(queues)][unit].append(lane)
        for turn in range(max(map(len, queues))):
            served = [list(queue.values())[turn] if turn < len(queue) else [] for queue in queues]
            texts = [f"{lanes[0]}{'+' * (len(lanes) > 1)}" if lanes else "" for lanes in served]
            rows.append([Cell(text, (_CONFLICT if turn else _SERVED) if text else _IDLE, span) for text in texts])
    title = "the lane that each bank serves, in each pass of the slowest instruction"
    return Panel(title, rows, [str(number) for number in range(len(rows))])


def _banks(layout: Layout, memory: Memory) -> Panel:
    def offset(flat: int) -> int:
        return int(memory.swizzled(memory.offsets(np.array(flat))))

    def look(run: Sequence[int]) -> tuple[str, str]:
        first, last = (offset(flat) % LINE_BITS for flat in (run[0], run[-1]))
        banks = dict.fromkeys((first // BANK_BITS, (last + memory.element_bits - 1) // BANK_BITS))
        return "-".join(map(str, banks)), pastel(first // CHUNK_BITS * 3 / 8, 1)

    return element_panel("the banks of each element", layout.shape, lambda flat: offset(flat) // CHUNK_BITS, look)


def draw_banks(layout: Layout, memory: Memory, plan: TransferPlan | None = None, is_store: bool = False) -> Picture:
    """Returns a picture of a transfer's bank conflicts. The default plan is of plain loads or stores."""
    if layout.is_uniform or not memory.shared:
        raise ValueError("Only shared memory has banks, and a splat never goes through them. Draw another layout.")
    plan = plan or plan_transfer(layout, memory)
    instructions = [_addresses(plan, access, memory) for access in plan.accesses]
    slowest = max(instructions, key=lambda x: memory.passes(x[0][:, None], x[1])[0])
    swizzle = f"a {memory.swizzle}-byte swizzle" if memory.is_swizzled else "no swizzle"
    title = (
        f"{describe(layout)}, {shape_text(layout.shape)} of {memory.element_bits} bits, in shared memory with {swizzle}"
    )
    notes = [
        f"Each warp issues {describe_transfer(plan, memory, is_store)}.",
        f"The cost is about {plan.cost:g} issue slots.",
        "A pass moves one word of each of the 32 banks. Red passes are conflicts, and + marks lanes served together.",
        *cropping(layout.shape),
    ]
    return Picture(title, notes, [_passes(*slowest, memory), _banks(layout, memory)])
