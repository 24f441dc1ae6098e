"""Random layouts, thread groups, operations and types against NumPy, with no hazard in strict mode."""

import math

import jax
import numpy as np
import pytest
from array_kernels import load, run_block
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from reduction_oracle import UFUNCS, assert_equal, exact_input, is_float, reduced, scanned
from target_runs import on_target

import mgpu
from mgpu import testing

FLOATS = ["float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2"]
INTEGERS = [f"{sign}int{bits}" for bits in (32, 8, 16, 64) for sign in ("", "u")]
BLOCKS = [128, 32, 48, 1, 96, 100, 256, 1024]


@pytest.fixture(params=[1, pytest.param(15, marks=pytest.mark.exhaustive)])
def law(request):
    def run(examples, test):
        options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
        settings(max_examples=examples * request.param, **options)(given(st.data())(test))()

    return run


def draw_case(data, dtypes=FLOATS + INTEGERS):
    """Returns a block's size, a layout over some of its threads, and a type."""
    block = data.draw(st.sampled_from(BLOCKS))
    threads = data.draw(testing.thread_groups(block))
    shape = list(data.draw(testing.shapes(max_size=24)))
    shape[data.draw(st.integers(0, len(shape) - 1))] *= len(threads) // data.draw(st.sampled_from([1, 2, 3, 4])) or 1
    layout = data.draw(testing.group_layouts(tuple(shape), threads))
    assume(layout.slots <= 96 and mgpu.layouts.coalesced_layout(shape, 8, threads).slots <= 96)
    return block, layout, np.dtype(data.draw(st.sampled_from(dtypes)))


def draw_operation(data, dtype):
    return data.draw(st.sampled_from([op for op in UFUNCS if not is_float(dtype) or op not in ("and", "or", "xor")]))


def apply(block, layout, inputs, expected, function):
    """Checks `function(*arrays, scratch)`, which idle warps skip."""

    def body(*refs):
        with mgpu.when(mgpu.in_group(layout.threads.warps if block % 32 == 0 else mgpu.ThreadGroup(block))):
            results = function(*(load(ref, x, layout) for ref, x in zip(refs, inputs, strict=False)), refs[-1])
            for result, out in zip(results, refs[len(inputs) : -1], strict=True):
                result.store_untiled(out)

    scratch = jax.ShapeDtypeStruct((min(8 * 96 * block, 48 << 10),), np.uint8)
    with jax.enable_x64():
        for actual, wanted in zip(run_block(body, inputs, expected, scratch, block), expected, strict=True):
            assert_equal(actual, wanted)


def test_reductions(law):
    def equals_numpy(data):
        block, layout, dtype = draw_case(data)
        op, propagate = draw_operation(data, dtype), data.draw(st.booleans())
        axes = tuple(data.draw(st.sets(st.integers(0, layout.rank - 1), min_size=1)))
        x = exact_input(layout.shape, dtype, op)
        if is_float(dtype) and data.draw(st.booleans()):
            x.flat[data.draw(st.integers(0, x.size - 1))] = np.nan
        expected = (reduced(x, op, axes, propagate),)
        with on_target(data.draw(st.sampled_from(["sm_90a", "sm_75", "sm_80"]))):
            apply(block, layout, [x], expected, lambda x, room: [x.reduce(op, axes, room, nan_propagate=propagate)])

    law(40, equals_numpy)


def test_scans(law):
    def equals_numpy(data):
        block, layout, dtype = draw_case(data)
        op, reverse = draw_operation(data, dtype), data.draw(st.booleans())
        axis, x = data.draw(st.integers(0, layout.rank - 1)), exact_input(layout.shape, dtype, op)
        expected = (scanned(x, op, axis, reverse),)
        apply(block, layout, [x], expected, lambda x, scratch: [x.scan(op, axis, scratch, reverse=reverse)])

    law(15, equals_numpy)


def test_a_scan_keeps_the_order_of_a_function_that_does_not_commute(law):
    def compose(first, then):
        return first[0] * then[0], first[1] * then[0] + then[1]

    def equals_a_loop(data):
        block, layout, dtype = draw_case(data, ["int32", "uint8"])
        axis, reverse = data.draw(st.integers(0, layout.rank - 1)), data.draw(st.booleans())
        inputs = [exact_input(layout.shape, dtype, op) for op in ("prod", "sum")]
        expected = tuple(x.copy() for x in inputs)
        a, b = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1, None] for x in expected)
        for i in range(1, len(a)):
            a[i], b[i] = compose((a[i - 1], b[i - 1]), (a[i], b[i]))
        apply(
            block, layout, inputs, expected, lambda a, b, room: mgpu.scan((a, b), compose, axis, room, reverse=reverse)
        )

    law(8, equals_a_loop)


def test_top_k_and_argmin(law):
    def equal_a_stable_sort(data):
        block, layout, dtype = draw_case(data)
        axis = data.draw(st.integers(0, layout.rank - 1))
        k = data.draw(st.integers(1, min(3, layout.shape[axis])))
        x = np.random.default_rng(0).integers(0, 9, layout.shape).astype(dtype)
        order = np.argsort(-x.astype(np.float64), axis, kind="stable").take(range(k), axis).astype(np.int32)
        expected = (np.take_along_axis(x, order, axis), order, np.asarray(x.astype(float).argmin(axis), np.int32))
        apply(block, layout, [x], expected, lambda x, room: [*mgpu.top_k(x, k, axis, room), mgpu.argmin(x, axis, room)])

    law(8, equal_a_stable_sort)


def test_conversions_and_broadcasts_between_groups(law):
    def equal_numpy(data):
        block, layout, dtype = draw_case(data)
        other = data.draw(testing.group_layouts((2, *layout.shape), data.draw(testing.thread_groups(block))))
        assume(other.slots <= 96 and math.prod(layout.shape) <= 512)
        x, scratch = exact_input(layout.shape, dtype, "max"), jax.ShapeDtypeStruct((1024,), np.uint64)
        expected = np.stack([x, x])

        def body(source, out, scratch):
            dims = range(1, other.rank)
            load(source, x, layout).broadcast_in_dim(other.shape, dims, other, scratch=scratch).store_untiled(out)

        with jax.enable_x64():
            assert_equal(run_block(body, [x], expected, scratch, block), expected)

    law(15, equal_numpy)
