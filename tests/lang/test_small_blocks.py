"""Things that compilers have got wrong in blocks of a warp or two."""

import jax.numpy as jnp
import numpy as np
import pytest
from one_kernel import array, build, counting, run

import mgpu
from mgpu import FragmentedArray


@pytest.mark.parametrize(("threads", "length"), [(32, 8), (32, 32), (64, 64), (64, 16)])
def test_a_reduction_reads_no_lane_that_holds_nothing(threads, length):
    def body(ctx, x, most, total, scratch):
        values = FragmentedArray.load_strided(x)
        values.reduce("max", 0, scratch).store_untiled(most)
        values.reduce("sum", 0, scratch).store_untiled(total)

    x, scalar = counting((length,)), array((), np.float32)
    assert run(body, [x], (scalar, scalar), array((2,)), threads=threads) == (length, x.sum())


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.int16])
def test_shuffles_move_halves_alone_and_in_pairs(dtype):
    def body(ctx, x, singles, pairs, _):
        lane = mgpu.lane_idx()
        mgpu.memref_store(mgpu.shfl_bfly(mgpu.memref_load(x, (lane, 1)), 4), singles, lane)
        values = FragmentedArray.load_strided(x, is_signed=mgpu.is_signed(dtype))
        values.registers[0] = mgpu.shfl_bfly(values.registers[0], 4)
        values.store_untiled(pairs)

    x, partners = counting((32, 2), dtype), np.arange(32) ^ 4
    singles, pairs = run(body, [x], (x[:, 0], x), threads=32)
    assert (singles == x[partners, 1]).all() and (pairs == x[partners]).all()
    assert mgpu.compile(build(body, [x], (x[:, 0], x), threads=32), x)[0].ptx.count("shfl.sync") == 2


@pytest.mark.parametrize("initial", [0, 7, -3, -0.5, 3.14, -np.inf, np.inf])
def test_a_variable_keeps_its_initial_value_in_a_register_through_a_loop(initial):
    def body(ctx, out, _):
        value, untouched = mgpu.Variable(initial), mgpu.Variable(initial)
        with mgpu.loop(mgpu.thread_idx()), mgpu.when(mgpu.thread_idx() != 5):
            value.set(value.get() + 1)
        mgpu.memref_store(value.get(), out, (0, mgpu.thread_idx()))
        mgpu.memref_store(untouched.get(), out, (1, mgpu.thread_idx()))

    out = array((2, 8), np.int32 if isinstance(initial, int) else np.float32)
    np.testing.assert_allclose(
        run(body, (), out, threads=8), initial + np.array([[0, 1, 2, 3, 4, 0, 6, 7], [0] * 8]), 1e-6
    )
    assert ".local" not in mgpu.compile(build(body, (), out, threads=8))[0].ptx


def test_a_warp_barrier_after_a_branch_and_inside_one():
    def body(ctx, x, out, shared):
        lane, eight = mgpu.thread_idx(), mgpu.ThreadGroup(8)
        with mgpu.when(lane < 8):
            mgpu.memref_store(mgpu.memref_load(x, lane), shared, (0, lane))
            mgpu.group_barrier(eight)
            mgpu.memref_store(mgpu.memref_load(shared, (0, 7 - lane)), shared, (1, lane))
        with mgpu.when(mgpu.warp_idx() == 0):
            mgpu.warp_barrier()
            mgpu.memref_store(mgpu.memref_load(shared, (1, lane % 8)), out, lane)

    x = counting((32,))
    np.testing.assert_array_equal(run(body, [x], x, array((2, 8), np.float32), threads=64), np.tile(x[7::-1], 4))


@pytest.mark.parametrize(("dtype", "count", "size"), [(jnp.int4, 127, 64), (jnp.uint4, 9, 8)])
def test_an_odd_number_of_nibbles_takes_whole_words(dtype, count, size):
    def body(ctx, out, shared):
        layout = mgpu.layouts.from_function((count,), lambda i: (i, 0))
        (FragmentedArray.broadcasted_iota(np.int32, (count,), 0, layout) % 8).astype(dtype).store_untiled(shared)
        mgpu.block_barrier()
        nibbles = FragmentedArray.load_untiled(shared, layout=layout, is_signed=mgpu.is_signed(dtype))
        nibbles.astype(np.int32).store_untiled(out)

    shapes = ((), array((count,)), array((count,), dtype))
    np.testing.assert_array_equal(run(body, *shapes), np.arange(count) % 8)
    assert mgpu.compile(build(body, *shapes))[0].resources.smem_bytes == size


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_math_on_a_vector_in_a_block_of_one_thread(dtype):
    def body(ctx, x, out, _):
        own = mgpu.ds(4 * mgpu.block_idx(), 4)
        FragmentedArray.load_strided(mgpu.memref_slice(x, own)).exp2().store_untiled(mgpu.memref_slice(out, own))

    x = counting((12,), dtype)
    np.testing.assert_allclose(run(body, [x], x, threads=1, blocks=3), 2**x, 1e-6)
    assert mgpu.compile(build(body, [x], x, threads=1, blocks=3), x)[0].ptx.count("ex2.approx") == 4
