"""Plans for the layouts that hardware fixes, against what the PTX ISA and bank arithmetic say."""

import numpy as np
import pytest

from mgpu import layouts
from mgpu.layouts import Axis, Digit, Layout, Memory, Tiling, owners, rearrange
from mgpu.layouts.matrices import M8N8, M8N8_TRANSPOSED
from mgpu.layouts.naming import describe


def tiled_memory(shape, bits, swizzle):
    columns = 8 * swizzle // bits
    sizes = (shape[0] // 8, 8, shape[1] // columns, columns)
    return Memory(Memory.digits_of(sizes, (8 * shape[1], columns, 8 * columns, 1)), bits, True, swizzle)


def test_wgmma_accumulator_is_as_the_isa_draws_it():
    thread, slot = np.indices((128, 12))
    row, column = thread // 32 * 16 + thread % 32 // 4 + slot // 2 % 2 * 8, slot // 4 * 8 + thread % 4 * 2 + slot % 2
    np.testing.assert_array_equal(owners(layouts.WGMMA_LAYOUT, (64, 24)), row * 24 + column)


def test_swizzled_halves_go_by_conflict_free_matrix_instructions():
    plan = layouts.plan_transfer(
        layouts.WGMMA_LAYOUT.bind((64, 64)), tiled_memory((64, 64), 16, 128), matrices=(M8N8, M8N8_TRANSPOSED)
    )
    assert (plan.matrix, len(plan.accesses), plan.conflict_factor) == (M8N8, 4, 1)


def test_staggering_removes_the_two_way_conflict_of_f32_accumulators():
    layout, memory = layouts.WGMMA_LAYOUT.bind((64, 32)), tiled_memory((64, 32), 32, 128)
    assert layouts.plan_transfer(layout, memory).conflict_factor == 2
    assert layouts.plan_transfer(layout, memory, stagger=True).conflict_factor == 1


def test_rows_of_one_line_conflict_without_a_swizzle():
    memory = Memory(((64 * 64, 1),), 16, True)
    assert layouts.plan_transfer(layouts.WGMMA_LAYOUT.bind((64, 64)), memory).conflict_factor == 8


def test_one_exchange_between_two_lanes_shuffles_half_the_words():
    source, target = layouts.WGMMA_LAYOUT_UPCAST_2X.bind((64, 64)), layouts.WGMMA_LAYOUT.bind((64, 64))
    assert layouts.plan_convert(source, target, 16).shuffles == source.slots * 16 // 32 // 2


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_staging_finds_a_placement_with_few_conflicts(bits):
    source, target = layouts.WGMMA_LAYOUT.bind((128, 128)), layouts.TMEM_NATIVE_LAYOUT.bind((128, 128))
    plan = layouts.plan_convert(source, target, bits, layouts.Scratch(1 << 16))
    assert plan.store.conflict_factor == plan.load.conflict_factor == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: owners(layouts.WGMMA_LAYOUT, (60, 8)), r"multiples of \(64, 8\)"),
        (lambda: layouts.WGStridedFragLayout((100,), 1), "does not divide"),
        (lambda: layouts.TiledLayout(Tiling(((64, 8),)), (-2,), (-1,), -1), "distinct"),
        (lambda: layouts.TiledLayout(Tiling(((64, 8), (1,))), (-3,), (-2,), -1), "64 warps, not 4"),
        (lambda: Layout((256,), (Digit(128, Axis.THREAD, 1),)), "each element"),
        (lambda: owners(layouts.WGMMA_LAYOUT, (1 << 20, 1 << 20)), "the limit is"),
        (lambda: rearrange.take_slice(layouts.WGMMA_LAYOUT, (64, 8), (slice(0, 16),)), "between threads"),
    ],
)
def test_bad_layouts_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_layout_too_long_for_some_named_ones_can_still_be_described():
    assert describe(layouts.coalesced_layout((1 << 16,), 32)).startswith("(elements 4×1;")
