"""Layouts over chosen threads, and the reductions over them."""

import re

import jax
import numpy as np
import pytest
from array_kernels import build_block, load, run_block, scratch_bytes
from reduction_oracle import assert_equal, exact_input

import mgpu
from mgpu import FragmentedArray, ThreadGroup
from mgpu.layouts import Axis, Digit, Layout, coalesced_layout, from_function, owners


def normalised(layout, guard=None):
    """Returns a body that divides each row by its sum, in the threads of `guard` or in all."""

    def body(x, out, scratch):
        with mgpu.when(guard is None or mgpu.in_group(guard)):
            rows = FragmentedArray.load_untiled(x, layout=layout)
            (rows / rows.reduce("sum", 1, scratch).broadcast_in_dim(rows.shape, [0], layout)).store_untiled(out)

    return body


def positive(shape):
    return np.random.default_rng(0).integers(1, 9, shape).astype(np.float32)


PLACES = {
    "part of a block": (128, (4, 512), lambda i, j: (j // 8, i * 8 + j % 8)),
    "two groups side by side": (128, (2, 512), lambda i, j: (i * 64 + j // 8, j % 8)),
    "two groups in half a block": (256, (2, 512), lambda i, j: (i * 64 + j // 8, j % 8)),
    "from thread 32": (128, (2, 512), lambda i, j: (32 + j // 8, i * 8 + j % 8)),
    "from inside a warp": (128, (1, 512), lambda i, j: (16 + j // 8, j % 8)),
    "from an odd thread": (256, (2, 128), lambda i, j: (5 + j, i)),
    "warps that are not neighbours": (256, (2, 512), lambda i, j: (i * 128 + j // 8, j % 8)),
    "every other warp": (128, (1, 64), lambda i, j: (j // 32 * 64 + j % 32, 0)),
    "every third thread": (96, (1, 32), lambda i, j: (3 * j, 0)),
    "48 threads of 128": (128, (1, 384), lambda i, j: (j // 8, j % 8)),
    "96 threads": (96, (4, 96), lambda i, j: (j, i)),
    "1000 threads": (1000, (1, 1000), lambda i, j: (j, 0)),
    "1024 threads": (1024, (2, 2048), lambda i, j: (j // 2, 2 * i + j % 2)),
    "one thread": (1, (2, 8), lambda i, j: (0, 8 * i + j)),
    "part of a warp": (64, (2, 16), lambda i, j: (40 + j // 2, 2 * i + j % 2)),
    "skewed": (32, (4, 32), lambda i, j: ((i + j) % 32, i)),
    "ragged": (64, (2, 100), lambda i, j: (j % 64, 2 * (j // 64) + i)),
}


@pytest.mark.parametrize("name", PLACES)
def test_rows_reduce_on_any_threads(name):
    block, shape, place = PLACES[name]
    layout, x = from_function(shape, place), positive(shape)
    table = owners(layout, shape)
    for flat, index in enumerate(np.ndindex(shape)):
        thread, register = place(*index)
        assert table[layout.threads.members.index(thread), register] == flat
    assert_equal(run_block(normalised(layout), [x], x, scratch_bytes(8192), block), x / x.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("threads", "guard", "barrier"),
    [
        (range(32, 96), range(32, 96), r"bar\.sync \S+, 64;"),
        (range(16, 80), range(96), r"bar\.sync \S+, 96;"),
        (range(40, 48), range(40, 48), None),
    ],
)
def test_idle_threads_need_not_arrive(threads, guard, barrier):
    x = positive((2, 8 * len(threads)))
    body = normalised(from_function(x.shape, lambda i, j: (threads[j // 8], 8 * i + j % 8)), ThreadGroup(guard))
    assert_equal(run_block(body, [x], x, scratch_bytes(256), 256), x / x.sum(1, keepdims=True))
    for target in ("sm_75", "sm_80", "sm_90a"):
        (compiled,) = mgpu.compile(build_block(body, [x], x, scratch_bytes(256), 256), x, target=target)
        barriers = re.findall(r"bar\.sync.*;", compiled.ptx)
        assert len(barriers) == (2 if barrier else 0) and all(re.fullmatch(barrier, found) for found in barriers)


@pytest.mark.parametrize(
    "group", [ThreadGroup(8, every=8), ThreadGroup(3, every=4), ThreadGroup(range(8, 56), every=64)]
)
def test_each_repeat_of_a_group_has_an_array_of_its_own(group):
    x = positive((192 // group.every, 2, 2 * len(group)))
    body = normalised(coalesced_layout(x.shape[1:], 32, group))

    def each(*refs):
        body(*(mgpu.memref_slice(ref, mgpu.thread_idx() // group.every) for ref in refs))

    scratch = jax.ShapeDtypeStruct((len(x), 64), np.float32)
    assert_equal(run_block(each, [x], x, scratch, 192), x / x.sum(2, keepdims=True))


def total_of(x, layout, threads, op="sum", axis=0):
    def body(source, out, scratch):
        load(source, x, layout).reduce(op, axis, scratch).store_untiled(out)

    return run_block(body, [x], np.asarray(x.sum(axis, x.dtype)), scratch_bytes(1024), threads)


def test_one_value_on_each_of_48_threads():
    assert total_of(np.arange(1, 49, dtype=np.float32), None, 48) == 1176


def test_replicas_count_once():
    layout = from_function((16,), lambda i, replica: (8 * i + replica, 0), replicas=8)
    assert total_of(np.ones(16, np.float32), layout, 128) == 16


@pytest.mark.parametrize(("width", "scale"), [(32, 2), (64, 2), (48, 2), (32, 3)])
def test_columns_whose_threads_interleave(width, scale):
    x = exact_input((width, scale), np.int32, "sum")
    layout = from_function(x.shape, lambda i, j: (i * scale + j, 0))
    assert_equal(total_of(x, layout, width * scale, "max"), x.max(0))


@pytest.mark.parametrize(
    ("shape", "new_shape", "vector", "dtype"),
    [((2, 192), (2, 6, 32), 3, "float32"), ((1, 2560), (1, 1, 2560), 4, "bfloat16"), ((384,), (32, 12), 1, "float32")],
)
def test_a_reduction_after_a_reshape_that_straddles_threads(shape, new_shape, vector, dtype):
    x = exact_input(shape, dtype, "max")

    def body(source, out, scratch):
        array = load(source, x, mgpu.WGStridedFragLayout(shape, vector))
        array.reshape(new_shape).reduce("absmax", -1, scratch).store_untiled(out)

    expected = np.abs(x).reshape(new_shape).max(-1)
    assert_equal(run_block(body, [x], expected, scratch_bytes(2048)), expected)


def test_an_irregular_layout_is_rearranged_visited_and_counted_once():
    layout = from_function((3, 5), lambda i, j, replica: (7 + (2 * i + j) % 6 + 40 * replica, i), replicas=2)
    x = np.arange(15, dtype=np.int32).reshape(3, 5)

    def body(source, transposed, part, built, sums, scratch):
        array = load(source, x, layout)
        array.transpose().store_untiled(transposed)
        array[1:, :2].store_untiled(part)
        FragmentedArray.build(
            x.shape, layout, lambda i, j: mgpu.memref_load(source, (2 - i, j)), is_signed=True
        ).store_untiled(built)
        (array * 0).store_untiled(sums)
        mgpu.group_barrier(layout.threads)
        array.store_untiled(sums, atomic="add")

    expected = (x.T, x[1:, :2], x[::-1], x)
    jax.tree.map(assert_equal, run_block(body, [x], expected, threads=64), expected)


def test_ragged_rows_are_searched_and_accumulated_where_they_lie():
    layout, x = from_function((2, 1001), lambda i, j: (j % 128, j // 128 * 2 + i)), exact_input((2, 1001), "i2", "max")
    expected = (x.argmax(1).astype(np.int32), 2 * x.sum(1, np.int32))

    def body(source, index, total, scratch):
        rows = load(source, x, layout)
        mgpu.argmax(rows, 1, scratch).store_untiled(index)
        mgpu.Reducer("sum", x.shape, layout, 1, np.int32).add(rows).add(rows).finish(scratch).store_untiled(total)

    jax.tree.map(assert_equal, run_block(body, [x], expected, scratch_bytes(32)), expected)


def test_idle_lanes_cannot_skip_a_barrier_of_several_warps():
    x, threads = positive((1, 64)), ThreadGroup(range(16, 80))
    with pytest.raises(ValueError, match=r"\.py:\d+: .*in_group\(group\.warps\)"):
        build_block(normalised(coalesced_layout(x.shape, 32, threads), threads), [x], x, scratch_bytes(64))


@pytest.mark.parametrize("threads", [None, ThreadGroup(range(8, 72))])
def test_other_threads_than_a_warpgroup_copy_asynchronously(threads):
    def body(source, out, tile):
        mgpu.cp_async(source, tile, layout=threads and coalesced_layout(x.shape, 32, threads))
        mgpu.await_cp_async(threads=threads)
        FragmentedArray.load_strided(mgpu.memref_transpose(tile, (1, 0)), threads=threads).store_untiled(out)

    x = positive((24, 32))
    assert_equal(run_block(body, [x], x.T, x, 96), x.T)


def test_a_value_reduced_by_some_threads_reaches_others():
    def body(source, out, scratch):
        total = FragmentedArray.load_strided(source, threads=ThreadGroup(range(32))).reduce("sum", 0)
        total.broadcast_in_dim((64,), (), coalesced_layout((64,), 32, range(64, 128)), scratch=scratch).store_untiled(
            out
        )

    x = positive((64,))
    assert_equal(run_block(body, [x], x, scratch_bytes(4)), np.full(64, x.sum()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: from_function((2, 8), lambda i, j: (j, 0)), r"drops element \(0, 0\): element \(1, 0\) also"),
        (lambda: from_function((8,), lambda i: None if i == 5 else (i, 0)), r"drops element \(5,\)"),
        (lambda: from_function((8,), lambda i: (i - 1, 0)), r"drops element \(0,\).*\(-1, 0\)"),
        (lambda: from_function((8,), lambda i, r: (i, r), replicas=2), r"doubles element \(0,\)"),
        (lambda: from_function((1 << 20, 4), divmod), "from 1 to 1048576 elements"),
        (lambda: Layout((4, 4), (Digit(8, Axis.THREAD, 2),), threads=8), r"drop element \(0, 1\)"),
        (
            lambda: Layout((16,), (Digit(8, Axis.THREAD, 1), Digit(2, Axis.REGISTER, 4)), threads=8),
            r"double element \(4,\)",
        ),
        (lambda: Layout((8,), (Digit(8, Axis.THREAD, 1),)), "count 8 threads"),
        (lambda: ThreadGroup(1 << 40), "Thread 1024 is not"),
        (lambda: ThreadGroup([3, 3]), "distinct"),
        (lambda: ThreadGroup(48, every=48), "tile warps"),
    ],
)
def test_bad_layouts_name_the_element_or_the_thread(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("block", "action", "message"),
    [
        (64, lambda x, _: FragmentedArray.load_strided(x, threads=ThreadGroup(96)), "does not hold"),
        (
            256,
            lambda x, s: load(x, np.float32(0)).to_layout(coalesced_layout((256,), 32, 256), scratch=s),
            "of its own",
        ),
        (1024, lambda *_: mgpu.group_barrier(ThreadGroup(64, every=64)), "Use fewer groups"),
    ],
)
def test_groups_that_do_not_suit_the_block_are_refused(block, action, message):
    with pytest.raises(ValueError, match=rf"\.py:\d+: .*{message}"):
        build_block(action, [np.zeros(256, np.float32)], (), scratch_bytes(1024), block)
