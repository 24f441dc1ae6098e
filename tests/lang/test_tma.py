import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from one_kernel import array, build, counting, run

import mgpu

ds = mgpu.ds


def at_run_time(number):
    return mgpu.block_idx() // 64 + number


def load(x, expected, prepare=lambda ref: ref, gmem_slice=lambda: (), cluster=1, **options):
    """Returns what each block's shared memory holds after a load, read without the swizzle."""

    def body(ctx, x, out, scratch):
        tile, barrier = scratch
        ctx.async_prefetch(gmem_ref=prepare(x), gmem_slice=gmem_slice(), **options)
        ctx.async_copy(src_ref=prepare(x), dst_ref=tile, gmem_slice=gmem_slice(), barrier=barrier, **options)
        barrier.wait()
        flat = mgpu.memref_reshape(tile, (expected.size,))
        ctx.async_copy(
            src_ref=flat, dst_ref=out, gmem_slice=mgpu.block_idx(), oob_mode=mgpu.OOBFillMode.PROMISE_IN_BOUNDS
        )

    out = array((2 * cluster, expected.size), x.dtype)
    result = run(body, (x,), out, (expected, mgpu.Barrier(1)), blocks=2 * cluster, cluster=(cluster, 1, 1))
    per_chunk = 128 // mgpu.ir.types.dtype_bitwidth(x.dtype)
    chunk = np.arange(expected.size // per_chunk)
    unswizzled = result.reshape(len(result), -1, per_chunk)[
        :, chunk ^ chunk // 8 % ((options.get("swizzle") or 16) // 16)
    ]
    for block in unswizzled:
        np.testing.assert_array_equal(block.reshape(expected.shape), expected)


def window(x, starts, shape):
    """Returns a slice of `x`, with zeros where it reaches past the edges."""
    margin = 600
    return np.pad(x, margin)[tuple(slice(margin + s, margin + s + n) for s, n in zip(starts, shape, strict=True))]


@hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
@hypothesis.given(st.data())
def test_any_tiled_window_of_a_matrix_loads_exactly(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    swizzle, dtype, cluster = pick(32, 64, 128), pick(np.int16, np.int32), pick(1, 2, 3, 4)
    tile = (pick(8, 24), swizzle // np.dtype(dtype).itemsize)
    counts = (pick(1, 2, 3, 12), pick(1, 2, 3))
    x = counting((pick(5, 48, 100), pick(24, 128, 200)), dtype)
    starts, known = (pick(0, 3, 24, -5), pick(0, 8, 64, -16)), pick(int, at_run_time)
    order = pick((0, 1, 2, 3), (1, 0, 2, 3), (2, 0, 1, 3))
    shape = np.multiply(counts, tile).tolist()
    expected = window(x, starts, shape).reshape(counts[0], tile[0], counts[1], tile[1]).swapaxes(1, 2).transpose(order)
    hypothesis.assume(order[0] != 2 or (swizzle == 128 and cluster == 1))
    load(
        x,
        expected,
        gmem_slice=lambda: tuple(ds(known(start), size) for start, size in zip(starts, shape, strict=True)),
        gmem_transform=(mgpu.TileTransform(tile), mgpu.TransposeTransform(order)),
        swizzle=swizzle,
        collective="x",
        cluster=cluster,
    )


def test_a_view_keeps_its_own_edges_when_its_start_is_known_only_at_run_time():
    x = counting((3, 20, 96))
    expected = window(x[1, 4:14, 32:64], (2, 8), (16, 32))

    def view(ref):
        return mgpu.memref_slice(ref, (at_run_time(1), slice(4, 14), ds(at_run_time(1) * 32, 32)))

    load(x, expected, view, lambda: (ds(2, 16), ds(8, 32)))


@pytest.mark.parametrize("index", [1, 2])
def test_an_array_of_more_than_five_dimensions(index):
    x = counting((3, 2, 2, 2, 3, 4, 32))
    expected = x[1, index, 0, :, 2, :3] if index < 2 else np.zeros((2, 3, 32), x.dtype)
    load(x, expected, gmem_slice=lambda: (1, at_run_time(index), 0, slice(None), at_run_time(2), slice(3)))


def test_long_rows_and_sub_byte_elements():
    x = counting((2, 257 * 4))
    load(x, x[1], gmem_slice=lambda: 1)
    load(x, window(x, (0, 512), (2, 1024)), gmem_slice=lambda: (slice(None), ds(512, 1024)))
    nibbles = (counting((16, 512), int) * 7 // 5 % 16 - 8).astype("int4")
    tiles = nibbles[:, 256:].reshape(2, 8, 2, 128).swapaxes(1, 2)
    options = {"swizzle": 64, "gmem_transform": mgpu.TileTransform((8, 128))}
    load(nibbles, tiles, gmem_slice=lambda: (slice(None), ds(256, 256)), **options)


@pytest.mark.parametrize(
    "reduction, dtype, combine",
    [(None, np.int32, lambda old, new: new), ("add", np.float32, np.add), ("smin", np.int32, np.minimum)],
)
def test_stores_are_clipped_and_reduced_and_need_no_final_wait(reduction, dtype, combine):
    def body(ctx, x, target, scratch):
        tile, barrier = scratch
        ctx.async_copy(src_ref=x, dst_ref=tile, barrier=barrier)
        barrier.wait()
        place = (ds(at_run_time(5), 16), ds(16, 32))
        ctx.async_copy(src_ref=tile, dst_ref=target, gmem_slice=place, reduction_op=reduction)

    x, old = 200 - counting((16, 32), dtype), counting((12, 40), dtype) % 50
    (result,) = jax.tree.leaves(run(body, (x,), (), (x, mgpu.Barrier(1)), inouts=(old,)))
    old[5:, 16:] = combine(old[5:, 16:], x[:7, :24])
    np.testing.assert_array_equal(result, old)


@pytest.mark.parametrize("offsets", [(0, 0), (2, 1)])
def test_im2col_gathers_one_tap_of_a_padded_convolution(offsets):
    def body(ctx, x, out, scratch):
        tile, barrier = scratch
        window = {"window_start_bounds": [(-1, -1)] * 2, "start_indices": (0, -1, -1, 0), "filter_offsets": offsets}
        ctx.async_copy_im2col(src_ref=x, dst_ref=tile, barrier=barrier, **window)
        barrier.wait()
        ctx.async_copy(src_ref=tile, dst_ref=out)

    x = counting((2, 4, 6, 8))
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    expected = padded[:, offsets[0] : offsets[0] + 4, offsets[1] : offsets[1] + 6].reshape(48, 8)
    np.testing.assert_array_equal(run(body, (x,), expected, (expected, mgpu.Barrier(1))), expected)


@pytest.mark.parametrize("partition", [mgpu.CopyPartition.PARTITIONED(1), mgpu.CopyPartition.REPLICATED])
def test_a_pair_of_blackwell_blocks_reports_to_its_leader(partition):
    if jax.default_backend() != "cpu":
        pytest.skip("needs the simulator")
    x = counting((8, 64))
    expected = np.stack([x, x] if partition is mgpu.CopyPartition.REPLICATED else np.split(x, 2, axis=1))

    def body(ctx, x, out, scratch):
        tile, barrier = scratch
        ctx.async_copy(src_ref=x, dst_ref=tile, barrier=barrier, collective="x", leader_tracked=partition)
        with mgpu.when(mgpu.cluster_idx() == 0):
            barrier.wait()
        mgpu.cluster_barrier()
        ctx.async_copy(src_ref=tile, dst_ref=out, gmem_slice=mgpu.block_idx())

    with mgpu.target("sm_100a"):
        result = run(body, (x,), expected, (expected[0], mgpu.Barrier(1)), blocks=2, cluster=(2, 1, 1))
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "shape, tile, options, message",
    [
        ((8, 64), (8, 32), {}, r"has shape \(8, 32\), but the slice .* \(8, 64\)"),
        ((8, 64), (8, 64), {"swizzle": 128}, "needs a last dimension of 32 elements"),
        ((8, 64), (8, 64), {"swizzle": 48}, "swizzle must be"),
        ((8, 33), (8, 32), {"gmem_slice": (slice(None), slice(32))}, "units of 16 bytes"),
        ((8, 64), (8, 32), {"gmem_slice": (slice(None), ds(1, 32))}, "start a row on a multiple of 16 bytes"),
        ((8, 64), (64, 8), {"gmem_transform": mgpu.TransposeTransform((1, 0))}, "cannot transpose single elements"),
        ((8, 64), (1, 1, 16, 64), {"gmem_transform": mgpu.TileTransform((16, 64))}, "do not divide"),
        ((8, 64), (8, 64), {"implementation": "cp_async"}, "not a valid AsyncCopyImplementation"),
        ((8, 64), (8, 64), {"barrier": None}, "reports to `barrier`"),
        ((8, 64), (8, 64), {"reduction_op": "add"}, "takes no `reduction_op`"),
    ],
)
def test_impossible_copies_are_refused(shape, tile, options, message):
    def body(ctx, x, scratch):
        ctx.async_copy(src_ref=x, dst_ref=scratch[0], **{"barrier": scratch[1], **options})

    with pytest.raises(ValueError, match=message):
        build(body, (array(shape),), (), (array(tile), mgpu.Barrier(1)))


def test_blocks_of_a_cluster_swap_shared_memory():
    def body(ctx, x, out, scratch):
        (own, received, barrier), rank = scratch, mgpu.block_idx()
        mgpu.FragmentedArray.load_strided(mgpu.memref_slice(x, rank)).store_untiled(own)
        mgpu.commit_shared()
        ctx.async_copy_to_block(src_ref=own, dst_ref=received, barrier=barrier, rank=1 - rank)
        barrier.arrive_expect_tx(4 * 128, mgpu.single_thread_predicate())
        barrier.wait()
        mgpu.FragmentedArray.load_strided(received).store_untiled(mgpu.memref_slice(out, rank))

    x, row = np.arange(256, dtype=np.float32).reshape(2, 128), array((128,), np.float32)
    swapped = run(body, (x,), x, (row, row, mgpu.Barrier(1)), blocks=2, cluster=(2, 1, 1))
    np.testing.assert_array_equal(swapped, x[::-1])


def test_tma_on_ampere_points_to_cp_async():
    with mgpu.target("sm_80"), pytest.raises(NotImplementedError, match=r"needs sm_90a.*CP_ASYNC"):
        build(lambda ctx, x, tile: ctx.async_copy(src_ref=tile, dst_ref=x), (array((32,)),), (), array((32,)))
