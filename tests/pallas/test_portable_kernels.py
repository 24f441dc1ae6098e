"""Portable Pallas kernels give what `interpret=True` gives, and the checker finds nothing in them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from small_integers import integers
from target_runs import checked, on_target

import mgpu
from mgpu import pallas as plgpu

X, Y = (integers(96, 80, seed=seed, dtype=np.float32) for seed in (0, 1))
IDS = np.random.default_rng(0).permutation(96).astype(np.int32)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def blocks(shape, index_map):
    return pl.BlockSpec(shape, index_map)


def assert_as_interpreted(make, *arrays):
    """`make(interpret=...)` returns the function."""
    with jax.default_device("cpu"):
        expected = make(interpret=True)(*arrays)
    jax.tree.map(np.testing.assert_array_equal, checked(make(interpret=False), *arrays), expected)


def call(kernel, out_shape, **options):
    return functools.partial(pl.pallas_call, kernel, out_shape=out_shape, **options)


def blocks_of(make, *arrays):
    (kernel,) = mgpu.compile(make(), *arrays)
    return kernel.program.grid


def test_blocks_that_reach_past_the_edges():
    def kernel(x, y, out):
        out[...] = x[...] * pl.program_id(0) + y[...].T.T - pl.num_programs(1)

    spec = blocks((40, 32), lambda i, j: (i, j))
    assert_as_interpreted(call(kernel, X, grid=(3, 3), in_specs=[spec, spec], out_specs=spec), X, Y)


def test_a_grid_with_names():
    def kernel(x, out):
        out[...] = x[...] + lax.axis_index("rows") * 10 + lax.axis_index("columns")

    spec, grid = blocks((32, 40), lambda i, j: (i, j)), (("rows", 3), ("columns", 2))
    result = checked(jax.vmap(call(kernel, X, grid=grid, in_specs=[spec], out_specs=spec)()), np.stack([X, Y]))
    np.testing.assert_array_equal(result, np.stack([X, Y]) + np.arange(96)[:, None] // 32 * 10 + np.arange(80) // 40)


def test_inline_ptx_of_the_triton_back_end():
    triton = pytest.importorskip("jax.experimental.pallas.triton")

    def kernel(x, out):
        triton.debug_barrier()
        out[...] = triton.approx_tanh(x[...])

    np.testing.assert_allclose(checked(call(kernel, X)(), X), np.tanh(X), atol=1e-3)


INDEXED = {
    "a run-time slice": lambda x, ids: x[pl.ds(ids[0] % 8, 16), :],
    "steps": lambda x, ids: x[2:50:3, ::2],
    "negative": lambda x, ids: x[-1] + x[3, -2],
    "a column": lambda x, ids: x[:, ids[1] % 80],
    "a view of a view": lambda x, ids: x.at[8:72, 16:].at[pl.ds(ids[2] % 8, 32)][:, 4:36],
    "a range as an array": lambda x, ids: x[(ids[3] % 8 + jnp.arange(16))[:, None], jnp.arange(32)[None] + 5],
    "ranges that transpose": lambda x, ids: x[jnp.arange(16)[None], jnp.arange(32)[:, None]],
    "a reversed range": lambda x, ids: x[95 - jnp.arange(32), :],
    "a diagonal": lambda x, ids: x[jnp.arange(64), jnp.arange(64)],
    "rows": lambda x, ids: x[ids[:32], 8:72],
    "a matrix of rows": lambda x, ids: x[ids[:32].reshape(4, 8)],
    "columns": lambda x, ids: x[:16, ids[:24] % 80],
    "elements": lambda x, ids: x[ids[:8][:, None], ids[8:24][None] % 80],
    "a mask": lambda x, ids: plgpu.load(x.at[:32], mask=ids[:80][None] < 40, other=-7.0),
    "a mask at the edge": lambda x, ids: plgpu.load(x.at[4, jnp.arange(128)], mask=jnp.arange(128) < 80, other=9.0),
    "a mask before the edge": lambda x, ids: plgpu.load(x.at[4, jnp.arange(64)], mask=jnp.arange(64) < 63, other=9.0),
    "a row of a tile": lambda x, ids: lax.dynamic_index_in_dim(x[:32], ids[0] % 32),
    "running sums": lambda x, ids: jnp.cumsum(x[:32], 1) + lax.cummax(x[:32], 0) + jnp.argmin(x[:32], 1)[:, None],
    "pieces": lambda x, ids: jnp.stack(jnp.split(jnp.concatenate([x[:16], x[32:48] * 2], 1), 2)[::-1]),
    "a batch of products": lambda x, ids: jnp.einsum("bik,bjk->bij", *[x[:64, :32].reshape(2, 32, 32)] * 2) + 1,
    "a matrix by a vector": lambda x, ids: x[:32] @ x[40],
    "integer products": lambda x, ids: plgpu.dot(*[x[:64, :64].astype(jnp.int8)] * 2, trans_b=True).astype("f4"),
    "a while loop": lambda x, ids: lax.while_loop(lambda v: v.sum() < 999, lambda v: v * 2 + 1, abs(x[:8])),
    "a run-time count": lambda x, ids: lax.fori_loop(ids[0] % 3, ids[1] % 5 + 3, lambda i, v: v + x[i] * i, x[0]),
    "no step": lambda x, ids: lax.fori_loop(ids[0] + 1, ids[0], lambda i, v: v + x[i], x[0]),
    "a switch": lambda x, ids: lax.switch(ids[4] % 3, [lambda: x[0], lambda: x[1] * 2, lambda: jnp.ones(80)]),
}


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.sampled(3)
def test_an_expression(name):
    def kernel(x, ids, out):
        out[...] = INDEXED[name](x, ids)

    refs = jax.eval_shape(lambda: INDEXED[name](jax.new_ref(X), jax.new_ref(IDS)))
    assert_as_interpreted(call(kernel, refs), X, IDS)


def test_scattered_and_masked_stores_update_an_alias():
    def kernel(_, y, ids, out):
        out[ids[:16], :] = y[:16]
        out[ids[16:24][:, None], ids[:4][None] % 4 * 0 + jnp.arange(4)] = y[:8, :4]
        plgpu.store(out.at[:8], y[8:16], mask=y[:8] > 0)
        out[90, 7] += 5.0

    assert_as_interpreted(call(kernel, X, input_output_aliases={0: 0}), X, Y, IDS)


def _accumulating(x, y, out):
    @pl.when(pl.program_id(2) == 0)
    def _():
        out[...] = jnp.zeros_like(out)

    out[...] += plgpu.dot(x[...], y[...])


def _accumulating_by_halves(x, y, out):
    for half in (slice(0, 32), slice(32, 64)):
        out[half] = jnp.where(pl.program_id(2) == 0, 0, out[half]) + plgpu.dot(x[half], y[...])


@pytest.mark.parametrize("kernel", [_accumulating, _accumulating_by_halves])
@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
@pytest.mark.sampled(2)
def test_an_axis_that_revisits_a_block_runs_in_order(kernel, target):
    a, b = integers(128, 192), integers(192, 128, seed=1)
    specs = blocks((64, 64), lambda i, j, k: (i, k)), blocks((64, 64), lambda i, j, k: (k, j))
    make = call(
        kernel, f32(128, 128), grid=(2, 2, 3), in_specs=specs, out_specs=blocks((64, 64), lambda i, j, k: (i, j))
    )
    with on_target(target):
        assert blocks_of(make, a, b) == (2, 2, 1)
        assert_as_interpreted(make, a, b)


@pytest.mark.parametrize(
    "index_map, grid, parallel",
    [
        (lambda i: (i // 2, i % 2), (6,), 6),
        (lambda i, j: (2 - i, 1 - j), (3, 2), 6),
        (lambda i, j: (i // 2, j), (6, 2), 2),
        (lambda i, j, k: (jnp.minimum(i + j, 2), k), (2, 2, 2), 2),
    ],
)
def test_an_index_map_is_tried_at_every_point(index_map, grid, parallel):
    def kernel(_, out):
        out[...] = out[...] * 2 + pl.program_id(0)

    spec = blocks((32, 40), index_map)
    make = call(kernel, X, grid=grid, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    assert np.prod(blocks_of(make, X)) == parallel
    assert_as_interpreted(make, X)


@pytest.mark.parametrize("step, parallel", [(16, 5), (15, 1)])
@pytest.mark.filterwarnings("ignore::mgpu.PerformanceWarning")
def test_a_kernel_that_indexes_a_whole_output_itself(step, parallel):
    def kernel(_, out):
        rows = pl.program_id(0) * step + jnp.arange(16)
        out[rows, :] = out[rows, :] * 2 + 1

    make = call(kernel, X, grid=(5,), input_output_aliases={0: 0})
    assert blocks_of(make, X) == (parallel, 1, 1)
    assert_as_interpreted(make, X)


def test_an_aliased_input_keeps_its_values_while_other_points_write():
    def kernel(x, out):
        out[pl.program_id(0)] = x[pl.program_id(0) + 1]

    assert_as_interpreted(call(kernel, X, grid=(95,), input_output_aliases={0: 0}), X)


def test_places_that_may_meet_run_in_order_unless_the_kernel_was_for_triton():
    def kernel(x, ids, out):
        out[ids[pl.program_id(0)]] = x[pl.program_id(0)]

    with pytest.warns(mgpu.PerformanceWarning, match="axis 0 of this kernel's grid runs in order.* of out"):
        assert blocks_of(call(kernel, X, grid=(96,)), X, IDS) == (1, 1, 1)
    make = call(kernel, X, grid=(96,), compiler_params=plgpu.CompilerParams())
    assert blocks_of(make, X, IDS) == (96, 1, 1)
    assert_as_interpreted(make, X, IDS)


def test_atomics_need_no_order():
    def kernel(x, _, __, total, most):
        plgpu.atomic_add(total, (slice(None),), x[...].sum(0))
        plgpu.atomic_max(most, (slice(None),), x[0].astype(jnp.int32))

    arrays, whole = (X, Y[0], np.full(80, -9, np.int32)), pl.BlockSpec()
    specs = [blocks((16, 80), lambda i: (i, 0)), whole, whole]
    make = call(kernel, arrays[1:], grid=(6,), in_specs=specs, input_output_aliases={1: 0, 2: 1})
    assert blocks_of(make, *arrays) == (6, 1, 1)
    assert_as_interpreted(make, *arrays)


@pytest.mark.parametrize("index", [..., slice(0, 80)], ids=["in registers", "in memory"])
def test_scratch_carries_on_from_one_point_to_the_next(index):
    def kernel(x, out, so_far):
        so_far[index] = jnp.where(pl.program_id(0) == 0, 0, so_far[index]) + x[...].sum(0)
        out[...] = x[...] + so_far[index]

    spec, scratch = blocks((16, 80), lambda i: (i, 0)), pltpu.VMEM((80 if index is ... else 96,), jnp.float32)
    make = call(kernel, X, grid=(6,), in_specs=[spec], out_specs=spec, scratch_shapes=[scratch])
    assert_as_interpreted(lambda **how: jax.vmap(make(**how)), np.stack([X, Y]))


def test_scalar_prefetch_steers_the_blocks():
    def kernel(ids, x, out):
        out[...] = x[...] + ids[pl.program_id(0)]

    spec = pltpu.PrefetchScalarGridSpec(
        1, (12,), [blocks((None, 80), lambda i, ids: (ids[i], 0))], blocks((None, 80), lambda i, ids: (i, 0))
    )
    assert_as_interpreted(call(kernel, f32(12, 80), grid_spec=spec), IDS, X)


def test_windows_that_overlap_and_a_grid_of_many_axes():
    def kernel(x, out):
        out[...] = x[:8] + x[4:] * (pl.program_id(0) + pl.program_id(3))

    spec = blocks((pl.Element(12), 16), lambda a, b, c, d: (8 * b + 32 * c, d))
    out_spec = blocks((None, None, None, 8, 16), lambda a, b, c, d: (a, b, c, 0, d))
    make = call(kernel, f32(2, 3, 2, 8, 80), grid=(2, 3, 2, 5), in_specs=[spec], out_specs=out_spec)
    assert_as_interpreted(make, X)


def test_a_masked_load_of_whole_rows_goes_straight_to_the_tensor_cores():
    def kernel(a, b, out):
        def step(i, total):
            k = i * 64 + jnp.arange(64)
            left = plgpu.load(a.at[jnp.arange(128)[:, None], k[None]], mask=k[None] < 200, other=0)
            return total + plgpu.dot(
                left, plgpu.load(b.at[k[:, None], jnp.arange(128)[None]], mask=k[:, None] < 200, other=0)
            )

        out[...] = lax.fori_loop(0, 4, step, jnp.zeros((128, 128)))

    a, b, make = (
        integers(128, 200, dtype=np.float16),
        integers(200, 128, seed=1, dtype=np.float16),
        call(kernel, f32(128, 128)),
    )
    text = mgpu.explain(make(), a, b, target="sm_90a")
    assert text.count('loads="tma"') == 2 and "stays in flight" in text
    assert_as_interpreted(make, a, b)


@pytest.mark.parametrize(
    "compute, named",
    [
        (lambda x: jnp.sort(x[...]), "`sort`"),
        (lambda x: lax.cumsum(x[...], reverse=True), "`cumsum`.* reverse"),
        (lambda x: x.reshape(80, 96)[...].T, "ReshapeTransform"),
    ],
)
def test_what_cannot_be_compiled_is_named_with_its_line(compute, named):
    def kernel(x, out):
        out[...] = compute(x)

    line = re.escape(f"{__file__}:{compute.__code__.co_firstlineno}: ")
    with pytest.raises(NotImplementedError, match=f"{line}.*{named}"):
        call(kernel, X)()(X)
