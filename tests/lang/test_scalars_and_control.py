import operator

import numpy as np
import pytest
from one_kernel import array, build, run

import mgpu

OPERATORS = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne"]
]


def test_integer_operators_agree_with_python():
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, 128, np.int32)
    y = rng.choice(np.int32([-8, -7, -1, 1, 3, 4, 50]), 128)
    pairings = [lambda a, b: (a, b), lambda a, b: (a, 8), lambda a, b: (a, -7), lambda a, b: (-50, b)]

    def body(ctx, xs, ys, out, _):
        thread = mgpu.thread_idx()
        a, b = mgpu.memref_load(xs, thread), mgpu.memref_load(ys, thread)
        for i, op in enumerate(OPERATORS):
            for j, pair in enumerate(pairings):
                mgpu.memref_store(op(*pair(a, b)).astype(np.int32), out, (i, j, thread))

    expected = [[op(*pair(x, y)) for pair in pairings] for op in OPERATORS]
    np.testing.assert_array_equal(run(body, (x, y), array((len(OPERATORS), 4, 128))), np.int32(expected))


@pytest.mark.parametrize(
    "compute, expected",
    [
        (lambda t: sum(t > bound for bound in range(3)), lambda t: min(t, 3)),
        (lambda t: (t > 1) * 3 - (t > 2), None),
        (lambda t: -(t > 1), None),
        (lambda t: mgpu.minimum(t > 1, t > 5), lambda t: t > 5),
        (lambda t: mgpu.select(~(t > 1) | np.False_, 4, 5), lambda t: 5 if t > 1 else 4),
        (lambda t: abs(t - 5) * np.array(2), None),
        (lambda t: (t.astype(np.float32) * 2**25).astype(np.uint32), lambda t: np.uint32(t << 25).view(np.int32)),
    ],
)
def test_conditions_count_and_numbers_mix_as_in_python(compute, expected):
    def body(ctx, out, _):
        mgpu.memref_store(compute(mgpu.thread_idx()).astype(np.int32), out, mgpu.thread_idx())

    np.testing.assert_array_equal(run(body, (), array((128,))), list(map(expected or compute, range(128))))


def test_a_variable_takes_the_kind_of_its_first_number():
    def body(ctx, out, _):
        quarter, is_late = mgpu.Variable(np.float32(0)), mgpu.Variable(False)
        quarter.set(mgpu.thread_idx().astype(np.float32) / 4)
        is_late.set(mgpu.thread_idx() > 0)
        mgpu.memref_store(mgpu.select(is_late.get(), quarter.get(), -1), out, mgpu.thread_idx())

    np.testing.assert_array_equal(run(body, (), array((4,), np.float32), threads=4), [-1, 0.25, 0.5, 0.75])


@pytest.mark.parametrize(
    "mistake, error, message",
    [
        (lambda t: t < 3_000_000_000, ValueError, "3000000000 is not among them"),
        (lambda t: divmod(t, 1 << 31), ValueError, "2147483648 is not among them"),
        (lambda t: t // 0, ZeroDivisionError, "constant zero"),
        (lambda t: range(t), TypeError, "mgpu.loop"),
        (lambda t: mgpu.Variable(0).set(t.astype(np.float32)), TypeError, "began as an integer"),
        (lambda t: mgpu.if_else(t > 0, 1, 2), TypeError, "mgpu.select"),
        (lambda t: mgpu.shfl_bfly(t, 32), ValueError, "32 leaves it"),
        (lambda t: mgpu.commit_shared("warp"), ValueError, "A scope is"),
    ],
)
def test_mistakes_with_scalars_are_refused_at_their_line(mistake, error, message):
    with pytest.raises(error, match=rf"test_scalars_and_control.py:\d+: .*{message}"):
        build(lambda ctx, _: mistake(mgpu.thread_idx()))


def test_floats_and_conversions():
    def body(ctx, out, _):
        thread = mgpu.thread_idx()
        x = (thread - 64).astype(np.float32) / 4
        mgpu.memref_store(mgpu.select(x < 0, -x, mgpu.minimum(x * 2 + 1, 9.5)), out, thread)

    x = (np.arange(128) - 64) / 4
    np.testing.assert_array_equal(
        run(body, (), array((128,), np.float32)), np.where(x < 0, -x, np.minimum(2 * x + 1, 9.5))
    )


def test_a_python_if_on_a_kernel_value_names_the_line_and_the_fix():
    def body(ctx, _):
        if mgpu.thread_idx() == 0:
            pass

    with pytest.raises(TypeError, match=r"test_scalars_and_control.py:\d+: .*mgpu.when"):
        build(body)


def test_divisibility_follows_arithmetic_and_loop_counters():
    def body(ctx, _):
        thread = mgpu.thread_idx()
        assert mgpu.is_known_divisible(thread * 24 + 48, 24)
        assert mgpu.is_known_divisible((thread << 5) // 4, 8)
        assert not mgpu.is_known_divisible(thread * 24 + 4, 8)
        with mgpu.loop(thread, start=32, step=96) as i:
            assert mgpu.is_known_divisible(i, 32) and not mgpu.is_known_divisible(i, 96)

    build(body)


def test_loops_and_branches_with_divergent_trip_counts():
    def collatz_step(state):
        n, steps = state["n"], state["steps"]
        return {"n": mgpu.if_else(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), "steps": steps + 1}

    def body(ctx, out, _):
        thread = mgpu.thread_idx()
        final = mgpu.while_loop(lambda state: state["n"] != 1, collatz_step, {"n": thread + 1, "steps": 0})
        total = mgpu.fori(thread, 0)(lambda i, total: total + i).result
        odd_ones = mgpu.Variable(0)
        with mgpu.loop(thread) as i, mgpu.when(i % 2 == 1):
            odd_ones.set(odd_ones.get() + 1)
        for row, value in enumerate((final["steps"], total, odd_ones.get())):
            mgpu.memref_store(value, out, (row, thread))

    def steps(n):
        return 0 if n == 1 else 1 + steps(n // 2 if n % 2 == 0 else 3 * n + 1)

    expected = [[steps(t + 1), sum(range(t)), t // 2] for t in range(128)]
    np.testing.assert_array_equal(run(body, (), array((3, 128))).T, expected)


@pytest.mark.parametrize("update, message", [(lambda x: (x, x), "structure"), (lambda x: x < 3, "i32 became i1")])
def test_a_carry_must_keep_its_form(update, message):
    with pytest.raises(ValueError, match=message):
        build(lambda ctx, _: mgpu.fori(3, 0)(lambda i, x: update(x)))


def test_positions_in_a_three_dimensional_launch():
    def body(ctx, out, _):
        ids = (mgpu.lane_idx(), mgpu.warp_idx(), mgpu.warpgroup_idx(), mgpu.block_idx("y"))
        mgpu.warpgroup_barrier()
        for row, value in enumerate(ids):
            mgpu.memref_store(value, out, (row, mgpu.block_idx(), mgpu.thread_idx()))

    result = mgpu.as_gpu_kernel(body, (2, 3, 2), (8, 5, 4), (), array((4, 12, 160)), ())()
    block, thread = np.indices((12, 160))
    np.testing.assert_array_equal(result, [thread % 32, thread // 32, thread // 128, block // 2 % 3])


def test_warp_reductions_and_partitions():
    def body(ctx, out, _):
        thread = mgpu.thread_idx()
        wide = mgpu.warp_tree_reduce(thread.astype(np.int64) << 33, operator.add, 8) >> 33
        grid = mgpu.Partition((64, 96), partition=(1, None, 1), num_chunks=(2, 5, 4))
        assert grid.target_block_shape == (64, 12)
        nested = mgpu.Partition1D(96, num_chunks=2).refine(chunk=1, chunk_size=12)
        values = (wide, mgpu.redux(thread, -1, "max"), grid.get_base(1, 3, thread)[1], nested.get_base(thread))
        for row, value in enumerate(values):
            mgpu.memref_store(value.astype(np.int32), out, (row, thread))

    thread = np.arange(128)
    sums = thread.reshape(-1, 8).sum(1).repeat(8)
    np.testing.assert_array_equal(run(body, (), array((4, 128))), [sums, thread | 31, *[48 + 12 * thread] * 2])


def test_printed_text_stays_text():
    def body(ctx, _):
        mgpu.debug_print('100%s "{{}}" {} {}', mgpu.thread_idx(), "%n")

    assert b'100%%s "{}" %lld %%n\n' in mgpu.compile(build(body))[0].cubin
    with pytest.raises(ValueError, match=r"one plain \{\} for each"):
        build(lambda ctx, _: mgpu.debug_print("{} {}", 1))
