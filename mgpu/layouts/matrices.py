"""Recognising transfers that `ldmatrix` and `stmatrix` can do."""

import dataclasses

import numpy as np

from mgpu.layouts.groups import WARP_SIZE
from mgpu.layouts.memory import CHUNK_BITS
from mgpu.layouts.radix import Table


@dataclasses.dataclass(frozen=True)
class MatrixShape:
    """One form of the instructions. A matrix is `rows` rows of 16 bytes, each at an address that one lane gives."""

    name: str
    rows: int
    transposed_bits: int | None = None  # The width of the elements that it transposes.

    @property
    def words(self) -> int:
        """The 32-bit registers that one matrix fills in each lane."""
        return self.rows // 8

    def fragment(self, element_bits: int) -> tuple[Table, Table]:
        """Returns the row, and the bit offset in that row, of each [lane, element] of one matrix."""
        per_word = 32 // element_bits
        lane, element = np.indices((WARP_SIZE, per_word * self.words))
        outer, inner = lane // 4 + 8 * (element // per_word), lane % 4 * per_word + element % per_word
        row, column = (inner, outer) if self.transposed_bits else (outer, inner)
        return row, column * element_bits


M8N8 = MatrixShape("m8n8", 8)
M8N8_TRANSPOSED = MatrixShape("m8n8", 8, transposed_bits=16)
M16N16_TRANSPOSED = MatrixShape("m16n16", 16, transposed_bits=8)


def find_matrices(shape: MatrixShape, offsets: Table, element_bits: int) -> tuple[Table, Table] | None:
    """Splits a thread's slots into matrices, given every [thread, slot]'s bit offset in memory.

    Returns the slots as [matrix, element] and the rows' offsets as [warp, matrix, row], or None if they do not fit.
    """
    if element_bits > 32 or shape.transposed_bits not in (None, element_bits):
        return None
    row, column = shape.fragment(element_bits)
    lane_steps = offsets[:WARP_SIZE, 0] - offsets[0, 0]
    if not np.array_equal(lane_steps[row[:, 0] == 0], column[row[:, 0] == 0, 0]):
        return None
    slots = _group_slots(offsets[0].tolist(), row[0].tolist(), column[0].tolist())
    if slots is None:
        return None
    starts = offsets[:, slots].reshape(-1, WARP_SIZE, *slots.shape).transpose(0, 2, 1, 3) - column
    rows = np.zeros((*starts.shape[:2], shape.rows), np.int64)
    rows[:, :, row] = starts
    if (rows[:, :, row] != starts).any() or (rows % CHUNK_BITS).any():
        return None
    return slots, rows


def _group_slots(offsets: list[int], rows: list[int], columns: list[int]) -> Table | None:
    """Picks each matrix's slots by lane 0's fragment: a new row takes the next free slot, which fixes the rest."""
    free = {offset: slot for slot, offset in enumerate(offsets)}
    if len(free) != len(offsets) or len(offsets) % len(rows):
        return None
    slots = []
    while free:
        row_starts: dict[int, int] = {}
        for row, column in zip(rows, columns, strict=True):
            start = row_starts.setdefault(row, next(iter(free)) - column)
            if start + column not in free:
                return None
            slots.append(free.pop(start + column))
    return np.array(slots).reshape(-1, len(rows))
