"""Plans for `tcgen05.ld` and `tcgen05.st` (PTX ISA, "Data Movement Shape").

Each shape of the instructions moves all of an array, and leaves it in some register layout. The plan is the shape
whose layout is cheapest to convert to, or from, the one that is wanted.
"""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from mgpu.layouts import rearrange
from mgpu.layouts.convert import plan_convert
from mgpu.layouts.digits import Layout
from mgpu.layouts.groups import WARP_SIZE, WARPGROUP_SIZE
from mgpu.layouts.radix import Shape, Table
from mgpu.layouts.tensor_memory import TMEMLayout

_MOST_WORDS = 64


class AccessShape(NamedTuple):
    """`lanes` lanes by `columns` columns. With 16 lanes, four threads share each of 8 lanes, and then of 8 more."""

    lanes: int
    columns: int

    def fragment(self) -> tuple[Table, Table]:
        """Returns the lane and the column of each [thread, word]."""
        if self.lanes == WARP_SIZE:
            thread = np.arange(WARP_SIZE)[:, None]
            return thread, 0 * thread
        run = self.columns // 4
        thread, word = np.indices((WARP_SIZE, 2 * run))
        return thread // 4 + word // run * 8, thread % 4 * run + word % run

    def __str__(self) -> str:
        return f"{self.lanes}x{32 * self.columns}b"


ROW_PER_THREAD = AccessShape(32, 1)
_SHAPES = (ROW_PER_THREAD, AccessShape(16, 8), AccessShape(16, 4))


class TMEMAccess(NamedTuple):
    """One instruction: its shape `repeats` times over, from a lane among the warp's 32 and a column."""

    lane: int
    column: int
    repeats: int
    words: int


@dataclasses.dataclass(frozen=True, eq=False)
class TMEMPlan:
    """The instructions, whose words hold `per_word` elements each: in turn, the slots `slots` of `layout`.

    With `pairs_columns`, a word holds the low halves of two columns.
    """

    shape: AccessShape
    pairs_columns: bool
    accesses: tuple[TMEMAccess, ...]
    per_word: int
    layout: Layout
    slots: tuple[int, ...]
    conversion_cost: float

    @property
    def cost(self) -> float:
        """Roughly the issue slots that one warp spends."""
        return sum(1 + access.words for access in self.accesses) + self.conversion_cost


@functools.lru_cache(maxsize=1024)
def plan_tmem_transfer(tmem: TMEMLayout, registers: Layout, element_bits: int, is_store: bool) -> TMEMPlan:
    """Returns the cheapest way to load an array into a register layout, or to store it from one."""
    plans = []
    for shape in _SHAPES:
        for pairs_columns in (True, False) if tmem.vector_length * element_bits == 16 else (False,):
            if tmem.cols_in_shape(registers.shape, element_bits) % (shape.columns << pairs_columns) == 0:
                # A shape may leave no layout, or one that only shared memory could convert.
                with contextlib.suppress(ValueError):
                    plan = _plan(tmem, registers.shape, shape, pairs_columns)
                    ends = (registers, plan.layout) if is_store else (plan.layout, registers)
                    plans.append(dataclasses.replace(plan, conversion_cost=plan_convert(*ends, element_bits).cost))
    if not plans:
        raise ValueError(
            "A warp reaches only its own 32 lanes of tensor memory, and this register layout gives it other "
            "elements. Use the layout that `load()` picks by default, and convert with to_layout."
        )
    return min(plans, key=lambda plan: plan.cost)


@functools.lru_cache(maxsize=1024)
def _plan(tmem: TMEMLayout, array_shape: Shape, shape: AccessShape, pairs_columns: bool) -> TMEMPlan:
    cells = tmem.cells(array_shape)
    per_word = tmem.vector_length << pairs_columns
    cells = cells.reshape(WARPGROUP_SIZE // WARP_SIZE, WARP_SIZE, -1, per_word)
    lanes, columns = shape.fragment()
    count, accesses, pieces = cells.shape[2] // shape.columns, [], []
    for first_lane in range(0, WARP_SIZE, shape.lanes):
        done = 0
        while done < count:
            repeats = min(1 << (count - done).bit_length() - 1, _MOST_WORDS // lanes.shape[1])
            accesses.append(
                TMEMAccess(first_lane, done * shape.columns << pairs_columns, repeats, repeats * lanes.shape[1])
            )
            pieces += [cells[:, first_lane + lanes, i * shape.columns + columns] for i in range(done, done + repeats)]
            done += repeats
    table = np.concatenate(pieces, axis=2).reshape(WARPGROUP_SIZE, -1)
    found = rearrange.layout_of(table, tmem.bind(array_shape))
    slots = tuple(np.argsort(found.slots).tolist())
    return TMEMPlan(shape, pairs_columns, tuple(accesses), per_word, found.layout.bind(array_shape), slots, 0)
