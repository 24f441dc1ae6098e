"""Masks, gathers, atomics, cp.async and awkward addresses."""

import jax
import numpy as np
import pytest
from array_kernels import assert_same, load, run, target_fixture

import mgpu
from mgpu import FragmentedArray, layouts

RNG = np.random.default_rng(0)
SHAPE = (64, 32)
ROWS = mgpu.WGMMA_ROW_LAYOUT
each_target = target_fixture("sm_80", "sm_90a")


def numbers(shape, dtype):
    return RNG.integers(-8, 8, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int4", "bool"])
@pytest.mark.parametrize("mask_shape", [SHAPE, SHAPE[:1]])
def test_masked_loads_fill_and_masked_stores_keep(dtype, mask_shape):
    x, old, mask = numbers(SHAPE, dtype), numbers(SHAPE, dtype), RNG.random(mask_shape) < 0.7

    def body(x_ref, mask_ref, kept, filled, _):
        wanted = load(mask_ref, mask, mgpu.WGMMA_LAYOUT if mask.ndim == 2 else ROWS)
        array = load(x_ref, x, mgpu.WGMMA_LAYOUT, mask=wanted, fill=1)
        array.store_untiled(filled)
        array.store_untiled(kept, mask=wanted)

    filled, kept = run(body, [x, mask], x, inout=[old])
    where = mask.reshape(64, -1)
    assert_same(filled, np.where(where, x, np.ones_like(x)))
    assert_same(kept, np.where(where, x, old))


def test_gather_and_scatter_skip_masked_rows_that_are_out_of_bounds(each_target):
    x, rows = numbers((100, 32), np.float16), RNG.permutation(128)[:64].astype(np.int32)

    def body(x_ref, rows_ref, scattered, gathered, _):
        indices = load(rows_ref, rows, ROWS)
        array = load(x_ref, x, mgpu.WGMMA_LAYOUT, rows=indices, mask=indices < 100, fill=-1)
        array.store_untiled(gathered)
        array.store_untiled(scattered, rows=indices, mask=indices < 100)

    gathered, scattered = run(body, [x, rows], x[:64], inout=[np.zeros_like(x)])
    assert_same(gathered, np.where(rows[:, None] < 100, x[np.minimum(rows, 99)], np.float16(-1)))
    assert_same(scattered, np.where(np.isin(np.arange(100), rows)[:, None], x, np.float16(0)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "int16", "uint8"])
@pytest.mark.parametrize("op", ["add", "max"])
def test_atomic_scatter_combines_repeated_rows(each_target, dtype, op):
    x, rows = RNG.integers(0, 4, (64, 8)).astype(dtype), RNG.integers(0, 5, 64).astype(np.int32)
    expected = np.ones((5, 8), np.float64)
    {"add": np.add, "max": np.maximum}[op].at(expected, rows, x.astype(np.float64))

    def body(x_ref, rows_ref, total, _):
        load(x_ref, x, mgpu.WGMMA_LAYOUT).store_untiled(total, rows=load(rows_ref, rows, ROWS), atomic=op)

    assert_same(run(body, [x, rows], (), inout=[np.ones((5, 8), dtype)])[0], expected.astype(dtype))


def test_replicas_add_once():
    x = numbers(8, np.int32)
    body = lambda x_ref, total, _: load(x_ref, x, mgpu.WGMMA_COL_LAYOUT).store_untiled(total, atomic="add")  # noqa: E731
    assert_same(run(body, [x], (), inout=[x])[0], 2 * x)


def test_nibbles_of_one_byte_on_different_threads():
    x = numbers((256,), "int4")
    layout = mgpu.WGStridedFragLayout(x.shape, 1)
    assert_same(run(lambda ref, out, _: load(ref, x, layout).store_untiled(out), [x], x), x)


@pytest.mark.parametrize("tiled", [False, True])
def test_rows_of_a_swizzled_buffer_from_a_run_time_offset(tiled):
    x, start = numbers((128, 64), np.float16), np.int32(3)

    def body(x_ref, start_ref, out, smem):
        load(x_ref, x, mgpu.WGMMA_LAYOUT).store_tiled(smem, 128, tiling_rank=2 * tiled)
        mgpu.warpgroup_barrier()
        first = load(start_ref, start).registers.item()
        if tiled:
            rows = FragmentedArray.broadcasted_iota(np.int32, (64,), 0, ROWS) + first
            FragmentedArray.load_tiled(smem, 128, rows=rows).store_untiled(out)
        else:
            window = mgpu.memref_slice(smem, mgpu.ds(first, 64))
            FragmentedArray.load_untiled(window, layout=mgpu.WGMMA_LAYOUT, swizzle=128).store_untiled(out)

    smem = jax.ShapeDtypeStruct((16, 1, 8, 64) if tiled else x.shape, x.dtype)
    assert_same(run(body, [x, start], x[:64], smem), x[3:67])


def test_an_odd_run_time_offset_narrows_the_accesses():
    x, start = numbers(2048, np.float32), np.int32(5)

    def body(x_ref, start_ref, out, _):
        window = mgpu.memref_slice(x_ref, mgpu.ds(load(start_ref, start).registers.item(), 1024))
        load(window, x).store_untiled(out)

    assert_same(run(body, [x, start], x[:1024]), x[5:1029])


def test_strided_layouts_cross_the_ends_of_padded_rows():
    x = numbers((256, 3, 7), np.int32)
    body = lambda ref, out, _: load(mgpu.memref_slice(ref, (slice(None), 1)), x, vec_size=2).store_untiled(out)  # noqa: E731
    assert_same(run(body, [x], x[:, 1]), x[:, 1])


@pytest.mark.parametrize("fill", [0, 5])
@pytest.mark.parametrize("columns", [64, 7])
def test_cp_async_gathers_masks_and_fills(each_target, fill, columns):
    x, rows = numbers((40, columns), np.float16), RNG.integers(0, 50, 32).astype(np.int32)
    layout = layouts.coalesced_layout((32, columns), 16)

    def body(x_ref, rows_ref, out, smem):
        indices = load(rows_ref, rows, layout.reduce((1,)))
        mgpu.cp_async(x_ref, smem, rows=indices, mask=indices < 40, fill=fill)
        mgpu.await_cp_async()
        load(smem, x).store_untiled(out)

    expected = np.where(rows[:, None] < 40, x[np.minimum(rows, 39)], np.float16(fill))
    assert_same(run(body, [x, rows], expected, expected), expected)


@pytest.mark.parametrize("start", [-8, 8, 3])
def test_async_copy_by_cp_async_reads_zeros_past_the_edges(each_target, start):
    x = numbers((24, 64), np.float16)

    def body(ctx, x_ref, out, scratch):
        smem, barrier = scratch
        ctx.async_copy(
            src_ref=x_ref,
            dst_ref=smem,
            gmem_slice=(mgpu.ds(0, 32), mgpu.ds(start, 64)),
            gmem_transform=mgpu.TileTransform((8, 32)),
            swizzle=64,
            barrier=barrier,
            implementation=mgpu.AsyncCopyImplementation.CP_ASYNC,
        )
        barrier.wait()
        mgpu.copy_tiled(smem, out, 64)

    expected = np.pad(x, ((0, 8), (8, 8)))[:, 8 + start : 72 + start]
    scratch = (jax.ShapeDtypeStruct((4, 2, 8, 32), x.dtype), mgpu.Barrier(1))
    assert_same(np.asarray(mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, expected, scratch)(x)), expected)


def test_optimized_refuses_heavy_bank_conflicts():
    x = numbers((64, 64), np.float16)
    with pytest.raises(layouts.TransferPlanDerivationError, match="4-way bank conflicts"):
        run(lambda ref, out, smem: load(ref, x, mgpu.WGMMA_LAYOUT).store_untiled(smem), [x], x, x)


def below(bound, shape):
    return FragmentedArray.broadcasted_iota(np.int32, shape, 0) < bound


@pytest.mark.parametrize(
    ("shape", "action", "message"),
    [
        ((5, 12), lambda x, smem: FragmentedArray.load_strided(x).store_untiled(smem, swizzle=128), "this has 240"),
        ((0, 8), lambda x, _: FragmentedArray.load_untiled(x, layout=mgpu.WGMMA_LAYOUT), "cannot be empty"),
        ((0, 8), mgpu.cp_async, "cannot be empty"),
        (SHAPE, lambda x, smem: mgpu.cp_async(x, mgpu.memref_reshape(smem, -1)), "nor a tiling of it"),
        (SHAPE, lambda x, _: FragmentedArray.load_strided(x, mask=below(3, (32,))), "leading dimensions"),
        (
            SHAPE,
            lambda x, _: FragmentedArray.load_untiled(x, layout=mgpu.WGMMA_LAYOUT, mask=below(3, SHAPE)),
            "Other warps hold this mask.*WGMMA_LAYOUT",
        ),
    ],
)
def test_impossible_transfers_are_refused(shape, action, message):
    x = np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match=message):
        run(action, [x], (), x)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="The array takes 2 GiB.")
def test_offsets_past_32_bits():
    x = jax.numpy.zeros((1 << 31) + 256, np.int8)

    def body(ctx, ref, _):
        start = mgpu.block_idx().astype(np.int64) * 128 + (1 << 31)
        ones = FragmentedArray.splat(mgpu.c(1, np.int8), (128,), is_signed=True)
        ones.store_untiled(mgpu.memref_slice(ref, mgpu.ds(start, 128)))

    (y,) = mgpu.as_gpu_kernel(body, (2, 1, 1), (128, 1, 1), (), (), (), inout_shape=x)(x)
    y = np.asarray(y)
    assert y[-256:].all() and not y[:-256].any()
