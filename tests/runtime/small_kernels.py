"""Kernels for the tests of what happens around a launch."""

import jax
import numpy as np

import mgpu

X = np.arange(128, dtype=np.float32)


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def load(ref):
    return mgpu.FragmentedArray.load_strided(ref)


def kernel(body, inputs, outputs, scratch=(), *, grid=(1, 1, 1), threads=128, wrap=mgpu.as_gpu_kernel, **options):
    return wrap(body, grid, (threads, 1, 1), inputs, outputs, scratch, **options)


def adder(amount=1.0, x=X, **options):
    return kernel(lambda ctx, x, out, _: (load(x) + amount).store_untiled(out), x, x, **options)


def tma_scaler(**options):
    """Returns `x * scale` for 16 rows of 32. Each block moves half of them through tensor maps."""

    def body(ctx, x, scale, out, scratch):
        tile, arrived = scratch
        rows = {"gmem_slice": mgpu.ds(mgpu.block_idx() * 8, 8), "swizzle": 128}
        ctx.async_copy(src_ref=x, dst_ref=tile, barrier=arrived, **rows)
        arrived.wait()
        (load(tile) * mgpu.memref_load(scale, ())).store_untiled(tile)
        mgpu.commit_shared()
        ctx.async_copy(src_ref=tile, dst_ref=out, **rows)

    scratch = (array(8, 32), mgpu.Barrier(1))
    return kernel(body, (array(16, 32), array()), array(16, 32), scratch, grid=(2, 1, 1), **options)


def column_sums(rows, **options):
    """Each block adds its row to a workspace, waits for all the others, and writes the total. One fits on an SM."""

    def body(ctx, x, out, scratch):
        total, done, _ = scratch
        load(mgpu.memref_slice(x, mgpu.block_idx())).store_untiled(total, atomic="add")
        mgpu.warpgroup_barrier()
        done.signal(predicate=mgpu.single_thread_predicate())
        done.wait(rows, decrement=False)
        load(total).store_untiled(mgpu.memref_slice(out, mgpu.block_idx()))

    scratch = (mgpu.Workspace((128,), np.float32), mgpu.Semaphore(), array(120 << 10, dtype=np.int8))
    return kernel(body, array(rows, 128), array(rows, 128), scratch, grid=(rows, 1, 1), **options)
