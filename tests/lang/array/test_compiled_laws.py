"""The layout laws again, as compiled kernels. A refusal is a failure."""

import itertools
import math

import jax
import numpy as np
import pytest
from array_kernels import apply, assert_same, load, run, scratch_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import mgpu
from mgpu import layouts, testing
from mgpu.layouts.naming import NAMED

law = settings(max_examples=15, derandomize=True, deadline=None, database=None)
SHAPES = testing.shapes(max_size=2048)


def by_thread(array, out):
    """Stores each thread's slots in a row of their own, so that a wrong load cannot hide a wrong store."""
    slots = array.digits.slots
    rows = layouts.Layout(
        (128, slots), (layouts.Digit(slots, layouts.Axis.REGISTER, 1), layouts.Digit(128, layouts.Axis.THREAD, slots))
    )
    mgpu.FragmentedArray.from_slots(array.slots(), rows.shape, rows, array.is_signed).store_untiled(out)


@law
@given(st.data(), SHAPES, testing.dtypes(sub_byte=True))
def test_convert(data, shape, dtype):
    source, target = data.draw(testing.layouts(shape)), data.draw(testing.layouts(shape))
    x = data.draw(testing.arrays(shape, dtype))
    expected = x.ravel()[layouts.owners(target, shape)]

    def body(ref, out, scratch):
        by_thread(load(ref, x, source).to_layout(target, scratch=scratch), out)

    assert_same(run(body, [x], expected, scratch_bytes(4 * x.size)), expected)


@law
@given(st.data(), SHAPES, st.sampled_from([np.int32, np.int16, np.int8]), st.sampled_from(["add", "max", "xor"]))
def test_reduce(data, shape, dtype, op):
    axes = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    x = data.draw(testing.arrays(shape, dtype))
    expected = np.asarray({"add": np.add, "max": np.maximum, "xor": np.bitwise_xor}[op].reduce(x, axes, dtype))
    layout = data.draw(testing.layouts(shape))
    assert_same(apply(lambda a, s: a.reduce(op, axes, s), [x], expected, layout, scratch_bytes(8192)), expected)


@law
@given(st.data(), SHAPES, testing.dtypes())
def test_broadcast(data, shape, dtype):
    dims = tuple(sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    x = data.draw(testing.arrays([shape[dim] for dim in dims], dtype))
    source, target = data.draw(testing.layouts(x.shape)), data.draw(testing.layouts(shape))
    expected = np.broadcast_to(x.reshape([n if dim in dims else 1 for dim, n in enumerate(shape)]), shape)
    result = apply(
        lambda a, s: a.broadcast_in_dim(shape, dims, target, scratch=s), [x], expected, source, scratch_bytes(8192)
    )
    assert_same(result, expected)


@law
@given(st.data(), st.sampled_from([8, 24, 64]), testing.dtypes(sub_byte=True), st.sampled_from([16, 32, 64, 128]))
def test_transfer_through_swizzled_tiles(data, rows, dtype, swizzle):
    tile = (8, 8 * swizzle // jax.dtypes.itemsize_bits(dtype))
    shape = (rows, tile[1] * data.draw(st.integers(1, 2)))
    first, second = data.draw(testing.layouts(shape)), data.draw(testing.layouts(shape))
    x = data.draw(testing.arrays(shape, dtype))

    def body(ref, out, smem):
        array = load(ref, x, first)
        array.store_tiled(smem, swizzle, optimized=False)
        mgpu.warpgroup_barrier()
        options = {"layout": second, "is_signed": array.is_signed, "optimized": False}
        mgpu.FragmentedArray.load_tiled(smem, swizzle, **options).store_untiled(out)

    assert_same(run(body, [x], x, jax.ShapeDtypeStruct(mgpu.tile_shape(shape, tile), dtype)), x)


def named_pairs():
    distinct = {layout.bind((128, 128)): layout for layout in NAMED.values() if layout.rank == 2}
    return list(itertools.permutations([*distinct.values(), layouts.WGStridedFragLayout((128, 128), 4)], 2))


def convert_named(source, target, dtype):
    x = np.random.default_rng(0).integers(-128, 1 << 30, (128, 128)).astype(dtype)

    def body(ctx, ref, out, scratch):
        by_thread(load(ref, x, source).to_layout(target, scratch=scratch), out)

    expected = x.ravel()[layouts.owners(target, x.shape)]
    kernel = mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, expected, scratch_bytes(x.nbytes))
    assert_same(np.asarray(kernel(x)), expected)
    return mgpu.compile(kernel, x)[0].ptx


@pytest.mark.parametrize(
    ("source", "target", "dtype"),
    [
        pytest.param(*pair, dtype, marks=() if number % 29 == 0 else pytest.mark.exhaustive)
        for number, (pair, dtype) in enumerate(itertools.product(named_pairs(), [np.int8, np.int16, np.int32]))
    ],
)
def test_named_layouts_convert_by_the_cheapest_means(source, target, dtype):
    ptx = convert_named(source, target, dtype)
    held, wanted = (layouts.owners(layout, (128, 128)) for layout in (source, target))

    def stays_within(threads):
        pairs = zip(held.reshape(-1, threads * held.shape[1]), wanted.reshape(128 // threads, -1), strict=True)
        return all(np.isin(w, h).all() for h, w in pairs)

    uses_shared_memory = any(word in ptx for word in ("st.shared", "stmatrix", "st.volatile.shared"))
    assert uses_shared_memory != stays_within(32)
    assert not (stays_within(1) and "shfl" in ptx)


def test_missing_scratch_is_an_error_with_the_bytes_and_the_line():
    x = np.zeros((128, 128), np.float16)
    with pytest.raises(ValueError, match=rf"test_compiled_laws.py:\d+: .*{math.prod(x.shape) * 2} bytes"):
        apply(lambda a: a.to_layout(mgpu.TMEM_NATIVE_LAYOUT), [x], x, mgpu.WGMMA_LAYOUT)
