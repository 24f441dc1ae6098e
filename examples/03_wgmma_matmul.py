"""A matmul on Hopper's tensor cores, with a block for each tile of the result.

One warp loads operands into a ring while a warpgroup multiplies them. mgpu/ops/gemm/ takes this to full speed.
"""

import jax
import numpy as np

import mgpu

# 64 f16 values fill one row of a 128-byte swizzle.
TILE = 64


def matmul_kernel(ctx, a, b, out, ring):
    rows, columns = mgpu.ds(mgpu.block_idx("x") * TILE, TILE), mgpu.ds(mgpu.block_idx("y") * TILE, TILE)
    depth = a.type.shape[1]

    with mgpu.when(mgpu.warp_idx() == 4), mgpu.loop(depth, step=TILE) as k:
        slot, along_k = ring.produce(), mgpu.ds(k, TILE)
        a_tile, b_tile = slot.buffers
        ctx.async_copy(src_ref=a, dst_ref=a_tile, gmem_slice=(rows, along_k), swizzle=128, barrier=slot.full)
        ctx.async_copy(src_ref=b, dst_ref=b_tile, gmem_slice=(along_k, columns), swizzle=128, barrier=slot.full)

    with mgpu.when(mgpu.warpgroup_idx() == 0):

        @mgpu.fori(depth, mgpu.WGMMAAccumulator.zero(TILE, TILE), step=TILE)
        def steps(k, acc):
            acc = mgpu.wgmma(acc, *ring.consume().buffers, swizzle=128)
            mgpu.wgmma_commit()
            mgpu.wgmma_wait()
            ring.release(after_wgmma=True)
            return acc

        steps.result.value.store_untiled(mgpu.memref_slice(out, (rows, columns)))


@jax.jit
def matmul(a, b):
    m, n = a.shape[0], b.shape[1]
    assert m % TILE == 0 and n % TILE == 0
    tile = jax.ShapeDtypeStruct((TILE, TILE), a.dtype)
    ring, result = mgpu.Ring((tile, tile), stages=4), jax.ShapeDtypeStruct((m, n), np.float32)
    return mgpu.as_gpu_kernel(matmul_kernel, (m // TILE, n // TILE, 1), (256, 1, 1), (a, b), result, ring)(a, b)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((128, 400), (400, 192)))
    np.testing.assert_allclose(matmul(a, b), a.astype(np.float32) @ b.astype(np.float32), atol=1e-3)
    print("The product is right.")
