"""Plans for moving an array between registers and memory."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mgpu.layouts.digits import Layout
from mgpu.layouts.flat import WIDEST_ACCESS_BITS
from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.matrices import MatrixShape, find_matrices
from mgpu.layouts.memory import CHUNK_BITS, Memory
from mgpu.layouts.radix import Table

_STAGGER_DISTANCES = (1, 2, 4, 8, 16)


class TransferPlanDerivationError(ValueError):
    """A transfer that was asked to be optimized has heavy bank conflicts."""


class Access(NamedTuple):
    """One instruction. Thread t moves `slots` at bit offset `plan.bases[base][t] + offset`, before the swizzle."""

    slots: tuple[int, ...]
    base: int
    offset: int


@dataclasses.dataclass(frozen=True, eq=False)
class TransferPlan:
    """The instructions of a load or store.

    With a `matrix` shape they are ldmatrix or stmatrix, and a thread's address is that of a row. With a
    `stagger_bit`, accesses come in pairs whose slots trade places in the lanes that have that bit set, which
    spreads each instruction over more banks. `regular` says that all slots step alike from thread to thread.
    """

    accesses: tuple[Access, ...]
    bases: tuple[Table, ...]
    passes: int
    ideal_passes: int
    regular: bool = True
    matrix: MatrixShape | None = None
    stagger_bit: int | None = None

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends."""
        selects = 0 if self.stagger_bit is None else self.ideal_passes / 2
        return len(self.accesses) + self.passes + selects

    @property
    def conflict_factor(self) -> float:
        """How many times longer bank conflicts, or scattered global accesses, make the transfer."""
        return self.passes / self.ideal_passes

    @property
    def bank_conflicts(self) -> str:
        """The conflicts in shared memory, in words."""
        return f"{self.conflict_factor:.2g}-way bank conflicts" if self.conflict_factor > 1 else "no bank conflicts"


@functools.lru_cache(maxsize=4096)
def plan_transfer(
    layout: Layout,
    memory: Memory,
    *,
    matrices: tuple[MatrixShape, ...] = (),
    stagger: bool = False,
    widest_bits: int = WIDEST_ACCESS_BITS,
    slots: tuple[int, ...] | None = None,
) -> TransferPlan:
    """Returns the cheapest transfer of all of a thread's slots, or of the given ones, with the means allowed."""
    chosen = np.arange(layout.slots) if slots is None else np.array(slots)
    elements = layout.dense_table[:, chosen]
    offsets = memory.offsets(elements)
    if not layout.has_digits and any(not stride for _, stride in memory.digits):
        widest_bits = memory.element_bits  # Slots that share a gathered row in one thread need not in the next.
    if len(layout.threads) % WARP_SIZE:
        matrices, stagger = (), False
    regular = bool((offsets == offsets[:, :1] + offsets[0] - offsets[0, 0]).all())
    order = np.lexsort((offsets[0], memory.aliases(elements[0])))
    groups = _widest_groups(offsets, order, memory, widest_bits)
    starts, bits = offsets[:, groups[:, 0]], groups.shape[1] * memory.element_bits
    plain = _plan(chosen[groups].tolist(), starts, memory.passes(starts[:WARP_SIZE], bits), regular=regular)
    candidates = []
    if regular and memory.shared and memory.alignment_bits >= CHUNK_BITS:
        candidates += [plan for shape in matrices if (plan := _plan_matrices(shape, offsets, chosen, memory))]
    candidates.append(plain)
    if stagger and regular and memory.shared and bits >= 32 and plain.passes > plain.ideal_passes:
        candidates += _staggered(chosen[groups], starts, bits, memory)
    return min(candidates, key=lambda plan: plan.cost)


def _widest_groups(offsets: Table, order: Table, memory: Memory, widest_bits: int) -> Table:
    """Returns the slots as [access, element], in the longest runs that are adjacent and aligned in every thread."""
    length = max(1, min(widest_bits, memory.alignment_bits) // memory.element_bits)
    while length > 1:
        if len(order) % length == 0:
            runs = offsets[:, order].reshape(len(offsets), -1, length)
            adjacent = (runs - runs[..., :1] == np.arange(length) * memory.element_bits).all()
            if adjacent and not (runs[..., 0] % (length * memory.element_bits)).any():
                break
        length //= 2
    groups = order.reshape(-1, length)
    return groups[np.argsort(groups[:, 0])]


def _plan(
    slots: Sequence[Sequence[int]],
    starts: Table,
    passes: tuple[int, int],
    *,
    regular: bool = True,
    matrix: MatrixShape | None = None,
    stagger_bit: int | None = None,
) -> TransferPlan:
    """Makes a plan from each [thread, access]'s offset, sharing the per-thread parts that repeat."""
    numbers: dict[bytes, int] = {}
    bases: list[Table] = []
    accesses = []
    for group, base, offset in zip(slots, (starts - starts[0]).T, starts[0].tolist(), strict=True):
        number = numbers.setdefault(base.tobytes(), len(numbers))
        if number == len(bases):
            bases.append(base.copy())
        accesses.append(Access(tuple(group), number, offset))
    return TransferPlan(tuple(accesses), tuple(bases), *passes, regular, matrix, stagger_bit)


def _plan_matrices(shape: MatrixShape, offsets: Table, chosen: Table, memory: Memory) -> TransferPlan | None:
    found = find_matrices(shape, offsets, memory.element_bits)
    if found is None:
        return None
    slots, rows = found
    plan = _group_matrices(shape, chosen[slots], rows, memory)
    # With an odd number of tiles in a row, pairs of matrices from different rows keep every access on one address.
    for distance in range(3, len(slots) // 4 + 1, 2):
        if len(plan.bases) > 1 and len(slots) % (4 * distance) == 0:
            order = np.arange(len(slots)).reshape(-1, 2, distance, 2).transpose(0, 2, 1, 3).ravel()
            other = _group_matrices(shape, chosen[slots[order]], rows[:, order], memory)
            plan = min(plan, other, key=lambda plan: len(plan.bases))
    return plan


def _group_matrices(shape: MatrixShape, slots: Table, rows: Table, memory: Memory) -> TransferPlan:
    groups, starts, done = [], [], 0
    while done < len(slots):
        count = next(n for n in (4, 2, 1) if n * shape.words <= 4 and done + n <= len(slots))
        groups.append(slots[done : done + count].ravel().tolist())
        given = rows[:, done : done + count].reshape(len(rows), -1)
        starts.append(np.tile(given, WARP_SIZE // given.shape[1]).ravel())
        done += count
    return _plan(groups, np.array(starts).T, memory.passes(rows[0].reshape(-1, 8).T, CHUNK_BITS), matrix=shape)


def _staggered(groups: Table, starts: Table, bits: int, memory: Memory) -> Iterator[TransferPlan]:
    """Yields the pairing of accesses, and the lane bit that swaps each pair, that has the fewest conflicts."""
    threads, options = np.arange(len(starts))[:, None], []
    for distance in (d for d in _STAGGER_DISTANCES if len(groups) % (2 * d) == 0):
        order = np.arange(len(groups)).reshape(-1, 2, distance).transpose(0, 2, 1).ravel()
        for bit in range(WARP_SIZE.bit_length() - 1):
            swapped = np.where(threads >> bit & 1, starts[:, order.reshape(-1, 2)[:, ::-1].ravel()], starts[:, order])
            options.append((memory.passes(swapped[:WARP_SIZE], bits), bit, order, swapped))
    if options:
        passes, bit, order, swapped = min(options, key=lambda option: option[0])
        yield _plan(groups[order].tolist(), swapped, passes, stagger_bit=bit)
