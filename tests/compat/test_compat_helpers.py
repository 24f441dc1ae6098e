import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith
from small_integers import integers
from target_runs import checked, on_target

import mgpu
from mgpu.compat import gpu
from mgpu.compat.modules import build_package


def test_mosaic_gpus_small_helpers():
    utils = build_package("anywhere").utils

    def body(ctx, x, out, shared):
        (four,) = mgpu.FragmentedArray.load_strided(x, vec_size=4).registers.flat
        turned = utils.vector_concat([utils.vector_slice(four, slice(1, 4)), utils.vector_slice(four, slice(1))])
        weights = [mgpu.c(10**power, np.float32) for power in range(4)]
        utils.fence_release_sys()
        mgpu.memref_store(utils.dyn_dot(utils.vector_elements(turned), weights), out, mgpu.thread_idx())
        assert utils.is_memref_transposed(mgpu.memref_transpose(x, (1, 0))) and not utils.is_memref_transposed(x)
        assert not utils.is_cluster_smem_ref(x) and not utils.is_cluster_smem_ref(shared)

    x, expected = np.tile(np.float32([1, 2, 3, 4]), (128, 1)), np.full(128, 1432, np.float32)
    np.testing.assert_array_equal(mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, expected, x)(x), expected)


def test_what_mosaic_gpus_examples_use():
    x = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)

    def body(ctx, x, out, scratch):
        shared, barriers = scratch
        barrier = barriers[arith.ConstantOp(ir.IndexType.get(), 1)]

        @ctx.named_region("load")
        def load():
            ctx.async_copy(src_ref=x, dst_ref=shared, barrier=barrier)
            barrier.wait()

        load()
        assert gpu.utils.get_arch() == (9, 0)
        for row, column in gpu.WGMMA_LAYOUT.thread_idxs((64, 8)):
            for step in range(2):
                out[row, column + step] = shared[row, column + step] + 1

    with on_target("sm_90a"):
        kernel = gpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, (x, gpu.TMABarrier(2)))
        np.testing.assert_array_equal(checked(kernel, x), x + 1)
    assert gpu.WGMMA_LAYOUT.remove_dimension(1) == gpu.WGMMA_ROW_LAYOUT


def test_the_dialects_builders():
    """Each block of a pair multiplies its own matrix, and sends the product to the other."""
    a, b = integers(2, 64, 16, dtype=np.float16), integers(16, 8, dtype=np.float16)
    dialect, product = gpu.dialect, np.zeros((2, 64, 8), np.float32)

    def body(ctx, a, b, out, scratch):
        shared, (barrier, done) = scratch
        own, signal = mgpu.block_idx().astype(np.int32), barrier.as_barrier_memref()
        total = dialect.mma(mgpu.tile.zeros((64, 8)), a[dialect.assume_multiple(2 * own, 2) // 2], b[...])
        barrier.arrive_expect_tx(product[0].nbytes)
        dialect.async_store_smem(total, shared, signal, dialect.Dimension.x, 1 - own)
        dialect.wait(signal, mgpu.c(False, np.bool_))
        flat = ir.MemRefType.get((512,), shared.type.element_type, memory_space=shared.type.memory_space)
        out[own] = dialect.vector_load(dialect.reinterpret_cast(flat, shared)).reshape(64, 8)
        dialect.arrive(done.as_barrier_memref(), False)
        done.wait()
        mgpu.cluster_barrier()

    options = {"cluster": (2, 1, 1), "thread_semantics": mgpu.LoweringSemantics.Warpgroup}
    with on_target("sm_90a"):
        kernel = gpu.as_gpu_kernel(
            body, (2, 1, 1), (128, 1, 1), (a, b), product, (product[0], mgpu.Barrier(1, 2)), **options
        )
        np.testing.assert_array_equal(checked(kernel, a, b), (np.float32(a) @ np.float32(b))[::-1])


def test_shared_memory_by_its_offset_and_in_another_block():
    x = np.arange(256, dtype=np.float32).reshape(2, 128)

    def body(ctx, x, out, shared):
        own, thread = mgpu.block_idx().astype(np.int32), mgpu.thread_idx()
        shared[thread] = x[own, thread]
        mgpu.cluster_barrier()
        again = gpu.dialect.slice_smem(shared.type, 0)
        out[own, thread] = mgpu.memref_load(gpu.dialect.get_cluster_ref(again, x=1 - own), thread)
        mgpu.cluster_barrier()

    with on_target("sm_90a"):
        kernel = gpu.as_gpu_kernel(body, (2, 1, 1), (128, 1, 1), x, x, x[0], cluster=(2, 1, 1))
        np.testing.assert_array_equal(checked(kernel, x), x[::-1])


def test_a_matrix_in_tensor_memory_from_its_allocation():
    x = integers(128, 32)

    def body(ctx, x, out, address):
        with mgpu.when(mgpu.warp_idx() == 0):
            gpu.tcgen05.tmem_alloc(address, 32)
        mgpu.block_barrier()
        ref = gpu.tcgen05.TMEMRef.from_alloc(address, (128, 32), ir.F32Type.get(), collective=False)
        ref.store(mgpu.FragmentedArray.load_untiled(x, layout=mgpu.TCGEN05_LAYOUT, optimized=False))
        gpu.tcgen05.commit_tmem()
        ref.load().store_untiled(out, optimized=False)
        gpu.tcgen05.wait_load_tmem()
        mgpu.block_barrier()
        with mgpu.when(mgpu.warp_idx() == 0):
            gpu.tcgen05.tmem_dealloc(ref.address, 32)

    with on_target("sm_100a"):
        kernel = gpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), x, x, gpu.ShapeDtypeStruct((), np.int32))
        np.testing.assert_array_equal(checked(kernel, x), x)
