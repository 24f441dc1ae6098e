"""The algebra's laws, with plans run in NumPy."""

import itertools
import math

import numpy as np
import numpy_warpgroup as warpgroup
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mgpu import layouts, testing
from mgpu.layouts import Memory, Scratch, ScratchTooSmall, owners, rearrange
from mgpu.layouts.exchange import Exchange
from mgpu.layouts.matrices import M8N8, M8N8_TRANSPOSED, M16N16_TRANSPOSED
from mgpu.layouts.naming import NAMED
from mgpu.layouts.radix import Straddle, row_major_strides

law = settings(max_examples=120, derandomize=True, deadline=None, database=None)
MATRICES = (M8N8, M8N8_TRANSPOSED, M16N16_TRANSPOSED)
PLENTY = Scratch(1 << 20, loads=MATRICES, stores=MATRICES[:2])
BITS = st.sampled_from([32, 16, 8, 4, 64])


def draw_layout(data, shape):
    return data.draw(testing.layouts(shape)).bind(shape)


def holds_within(source, target, threads):
    groups = zip(source.table.reshape(128 // threads, -1), target.table.reshape(128 // threads, -1), strict=True)
    return all(set(wanted) <= set(held) for held, wanted in groups)


def check_conversion(source, target, bits):
    plan = layouts.plan_convert(source, target, bits, PLENTY)
    np.testing.assert_array_equal(warpgroup.convert(plan, source.table, target.slots), target.table)
    assert isinstance(plan, Exchange) == holds_within(source, target, 32)
    if holds_within(source, target, 1):
        assert plan.shuffles == 0
    return plan


@law
@given(st.data(), testing.shapes(min_rank=0))
def test_every_element_is_owned_equally_often(data, shape):
    table = owners(data.draw(testing.layouts(shape)), shape)
    assert table.shape[0] == 128
    np.testing.assert_array_equal(np.bincount(table.ravel()), [table.size // math.prod(shape)] * math.prod(shape))


@law
@given(st.data(), testing.shapes(), BITS)
def test_any_layout_converts_to_any_other(data, shape, bits):
    check_conversion(draw_layout(data, shape), draw_layout(data, shape), bits)


@law
@given(st.data(), testing.shapes(max_size=1024), BITS)
def test_conversions_within_warps_use_shuffles(data, shape, bits):
    source = data.draw(testing.tiled_layouts(shape)).bind(shape)
    lanes, rest = source.thread_bits()[:5], source.along(layouts.Axis.REGISTER)
    halves = [digit for digit in rest if digit.size == 2]
    mixed = data.draw(st.permutations([*lanes, *halves]))
    digits = [layouts.Digit(2, layouts.Axis.THREAD, digit.stride) for digit in (*mixed[:5], *source.thread_bits()[5:])]
    digits += [layouts.Digit(2, layouts.Axis.REGISTER, digit.stride) for digit in mixed[5:] if digit.stride]
    digits += [digit for digit in rest if digit.size != 2] + list(source.along(layouts.Axis.ELEMENT))
    assert isinstance(check_conversion(source, layouts.Layout(shape, tuple(digits)), bits), Exchange)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_named_layouts_convert_in_every_order(bits):
    bound = {layout.bind((128, 128)) for layout in NAMED.values() if layout.rank == 2}
    bound.add(layouts.WGStridedFragLayout((128, 128), 4).bind((128, 128)))
    for source, target in itertools.product(bound, repeat=2):
        check_conversion(source, target, bits)


@law
@given(st.data(), testing.shapes(), BITS)
def test_the_least_scratch_that_an_error_names_is_enough(data, shape, bits):
    source, target = draw_layout(data, shape), draw_layout(data, shape)
    try:
        plan = layouts.plan_convert(source, target, bits)
    except ScratchTooSmall as error:
        assert f"{error.whole_bytes} bytes" in str(error)
        plan = layouts.plan_convert(source, target, bits, Scratch(error.least_bytes))
        assert plan.scratch_bytes == error.least_bytes
    np.testing.assert_array_equal(warpgroup.convert(plan, source.table, target.slots), target.table)


@law
@given(st.data(), testing.shapes())
def test_reduction_counts_each_element_once(data, shape):
    axes = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1)))))
    x, source = np.random.default_rng(0).integers(1 << 30, size=shape), draw_layout(data, shape)
    try:
        plan = layouts.plan_reduce(source, axes)
    except Straddle:
        source = layouts.coalesced_layout(shape, 32)
        plan = layouts.plan_reduce(source, axes)
    totals = x.ravel()[source.table][:, plan.groups].sum(axis=2)
    for butterfly in plan.butterflies:
        totals = totals + totals[warpgroup.THREADS ^ butterfly.distance]
    for gather in plan.gathers:
        trip = layouts.plan_convert(gather.scattered, gather.gathered, 32, PLENTY)
        totals = warpgroup.convert(trip, totals, gather.gathered.slots).reshape(128, gather.parts, -1).sum(axis=1)
    np.testing.assert_array_equal(totals, np.ravel(x.sum(axes))[plan.result.table])


@law
@given(st.data(), testing.shapes(), BITS)
def test_broadcast_equals_numpy(data, shape, bits):
    dims = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    small = tuple(shape[dim] for dim in dims)
    source, target = draw_layout(data, small), draw_layout(data, shape)
    plan, copies = layouts.plan_broadcast(source, target, dims, bits, PLENTY)
    x = np.arange(source.size).reshape([size if dim in dims else 1 for dim, size in enumerate(shape)])
    result = warpgroup.convert(plan, source.table, copies.max() + 1)[:, copies]
    np.testing.assert_array_equal(result, np.broadcast_to(x, shape).ravel()[target.table])


@law
@given(st.data(), testing.shapes(), BITS, st.sampled_from([16, 32, 64, 128]), st.integers(0, 8))
def test_transfer_moves_each_slot_at_its_address(data, shape, bits, swizzle, padding):
    order = data.draw(st.permutations(range(len(shape))))
    padded = row_major_strides([shape[dim] + padding * (dim == order[-1]) for dim in order])
    memory = Memory(Memory.digits_of(shape, [padded[order.index(d)] for d in range(len(shape))]), bits, True, swizzle)
    layout = draw_layout(data, shape)
    threads, slots, where = warpgroup.addresses(
        layouts.plan_transfer(layout, memory, matrices=MATRICES, stagger=True), memory
    )
    np.testing.assert_array_equal(np.sort(slots), np.tile(np.arange(layout.slots), (128, 1)))
    np.testing.assert_array_equal(where, memory.swizzled(memory.offsets(layout.table[threads, slots])))


@law
@given(st.data(), testing.shapes(min_rank=2))
def test_rearranging_keeps_elements_in_place(data, shape):
    layout, order = data.draw(testing.tiled_layouts(shape)), data.draw(st.permutations(range(len(shape))))
    x, table = np.arange(math.prod(shape)).reshape(shape), owners(layout, shape)
    for plan, expected in (
        (rearrange.transpose(layout, shape, order), x.transpose(order)),
        (rearrange.reshape(layout, shape, shape[::-1]), x.reshape(shape[::-1])),
    ):
        np.testing.assert_array_equal(table[:, plan.slots], expected.ravel()[owners(plan.layout, expected.shape)])


@law
@given(st.data(), testing.shapes())
def test_tiled_reduction_agrees_with_the_digits(data, shape):
    layout, axes = data.draw(testing.tiled_layouts(shape)), data.draw(st.sets(st.integers(0, len(shape) - 1)))
    reduced = layout.bind(shape).reduce(tuple(axes))
    assert layout.reduce(tuple(axes)).bind(reduced.shape) == reduced
