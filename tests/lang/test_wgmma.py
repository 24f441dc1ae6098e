import jax.numpy as jnp
import numpy as np
import pytest
from one_kernel import array, build, run

import mgpu


def multiply(m, n, dtype, swizzle=128, a_is="k-major", b_is="k-major", acc_dtype=np.float32, b_dtype=None):
    """Checks `c + a @ b` on small integers, which every type holds exactly."""
    width = swizzle // np.dtype(dtype).itemsize
    k, tiling, signed = max(2 * width, 32), (8, width), mgpu.is_signed(dtype)
    rng, low = np.random.default_rng(0), 0 if signed is False else -3
    a, b, c = (rng.integers(low, 200 if signed is False else 4, shape) for shape in ((m, k), (k, n), (m, n)))
    stored = [
        (a.T if a_is == "transposed" else a).astype(dtype),
        (b.T if b_is == "k-major" else b).astype(b_dtype or dtype),
    ]

    def body(ctx, a_ref, b_ref, c_ref, out, scratch):
        (lhs, rhs), barrier = scratch
        for source, tile in ((a_ref, lhs), (b_ref, rhs)):
            transform = mgpu.TileTransform(tiling)
            ctx.async_copy(src_ref=source, dst_ref=tile, gmem_transform=transform, swizzle=swizzle, barrier=barrier)
        barrier.wait()
        load = mgpu.FragmentedArray.load_untiled
        if a_is == "registers":
            layout = mgpu.WGMMA_LAYOUT_8BIT if np.dtype(dtype).itemsize == 1 else mgpu.WGMMA_LAYOUT
            lhs = load(a_ref, layout=layout, is_signed=signed)
        elif a_is == "transposed":
            lhs = mgpu.memref_transpose(lhs, (1, 0, 3, 2))
        if b_is == "k-major":
            rhs = mgpu.memref_transpose(rhs, (1, 0, 3, 2))
        acc = mgpu.WGMMAAccumulator.from_registers(load(c_ref, layout=mgpu.WGMMA_LAYOUT, is_signed=signed))
        acc = mgpu.wgmma(acc, lhs, rhs, swizzle=swizzle)
        mgpu.wgmma_commit()
        mgpu.wgmma_wait()
        acc.value.store_untiled(out)

    tiles = [array(mgpu.tile_shape(x.shape, tiling), x.dtype) for x in stored]
    result = run(body, (*stored, c.astype(acc_dtype)), array((m, n), acc_dtype), (tiles, mgpu.Barrier(2)))
    np.testing.assert_array_equal(result, c + a @ b)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
@pytest.mark.parametrize(
    "a_is, b_is", [("k-major", "transposed"), ("transposed", "k-major"), ("registers", "transposed")]
)
def test_every_swizzle_and_transposition(swizzle, a_is, b_is):
    multiply(128, 128, jnp.bfloat16, swizzle, a_is, b_is)


@pytest.mark.parametrize("a_is", ["k-major", "registers"])
@pytest.mark.parametrize(
    "dtype, b_dtype, acc_dtype, n",
    [
        (np.float16, None, np.float16, 24),
        (np.float32, None, np.float32, 8),
        (jnp.float8_e4m3fn, jnp.float8_e5m2, np.float32, 72),
        (np.int8, None, np.int32, 40),
        (np.uint8, None, np.uint32, 32),
    ],
)
def test_every_type(a_is, dtype, b_dtype, acc_dtype, n):
    multiply(64, n, dtype, 64, a_is, acc_dtype=acc_dtype, b_dtype=b_dtype)


def test_a_zero_accumulator_takes_the_sign_of_its_dtype():
    def body(ctx, x, out, tile):
        mgpu.FragmentedArray.load_strided(x, is_signed=False).store_untiled(tile)
        mgpu.commit_shared()
        acc = mgpu.WGMMAAccumulator.zero(64, 64, np.uint32)
        acc = mgpu.wgmma(acc, tile, mgpu.memref_transpose(tile, (1, 0)), swizzle=32)
        mgpu.wgmma_commit()
        mgpu.wgmma_wait()
        acc.value.store_untiled(out)

    x = np.full((64, 32), 200, np.uint8)
    np.testing.assert_array_equal(run(body, (x,), array((64, 64), np.uint32), x), 32 * 200 * 200)


def test_more_columns_than_one_instruction_has():
    multiply(64, 264, np.float16)


def test_a_run_time_condition_discards_the_accumulator():
    def body(ctx, x, out, scratch):
        tile, barrier = scratch
        ctx.async_copy(src_ref=x, dst_ref=tile, swizzle=128, barrier=barrier)
        barrier.wait()

        @mgpu.fori(5, mgpu.WGMMAAccumulator.zero(64, 64), unroll=False)
        def steps(i, acc):
            acc = mgpu.wgmma(acc, tile, tile, accumulate=i != 2)
            mgpu.wgmma_commit()
            return acc

        mgpu.wgmma_wait()
        steps.result.value.store_untiled(out)

    x = np.random.default_rng(0).integers(-3, 4, (64, 64))
    result = run(body, (x.astype(np.float16),), array((64, 64), np.float32), (x.astype(np.float16), mgpu.Barrier(1)))
    np.testing.assert_array_equal(result, 3 * x @ x)


@pytest.mark.parametrize(
    "a, b, dtype, rows, message",
    [
        ((64, 64), (32, 64), np.float16, 0, "wgmma needs shapes"),
        ((64, 128), (128, 64), np.float16, 0, "cannot read `a`.*TileTransform"),
        ((64, 128), (128, 64), np.int16, 0, "cannot multiply i16"),
        ((64, 32), (32, 64), np.float32, 0, "transposes only 16-bit"),
        ((128, 64), (64, 64), np.float16, 3, "not known to start where its swizzle pattern does"),
    ],
)
def test_impossible_products_are_refused(a, b, dtype, rows, message):
    def body(ctx, tiles):
        mgpu.wgmma(mgpu.WGMMAAccumulator.zero(64, 64), mgpu.memref_slice(tiles[0], mgpu.ds(rows, 64)), tiles[1])

    with pytest.raises(ValueError, match=message):
        build(body, scratch=(array(a, dtype), array(b, dtype)))


def test_wgmma_on_blackwell_is_refused():
    with mgpu.target("sm_100a"), pytest.raises(NotImplementedError, match="wgmma needs sm_90a"):
        build(
            lambda ctx, tile: mgpu.wgmma(mgpu.WGMMAAccumulator.zero(64, 64), tile, tile),
            scratch=array((64, 64), "float16"),
        )
