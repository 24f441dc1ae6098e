"""Transposes a matrix, moving its tiles through shared memory with the Tensor Memory Accelerator.

TMA fills what lies past the edges with zeros on the way in, and drops it on the way out, so there are no masks.
"""

import jax
import jax.numpy as jnp
import numpy as np

import mgpu

# 64 bf16 values fill one row of a 128-byte swizzle, which spreads a column over the banks of shared memory.
TILE = 64
ONE_TILE = (1, 1, TILE, TILE)


def transpose_kernel(ctx, x, out, scratch):
    before, after, loaded = scratch
    rows, columns = mgpu.ds(mgpu.block_idx("x") * TILE, TILE), mgpu.ds(mgpu.block_idx("y") * TILE, TILE)
    ctx.async_copy(src_ref=x, dst_ref=before, gmem_slice=(rows, columns), swizzle=128, barrier=loaded)
    loaded.wait()
    tile = mgpu.FragmentedArray.load_tiled(mgpu.memref_reshape(before, ONE_TILE), swizzle=128, layout=mgpu.WGMMA_LAYOUT)
    # Each thread keeps its elements. Only their names change, and with them the addresses that they are stored at.
    tile.transpose().store_tiled(mgpu.memref_reshape(after, ONE_TILE), swizzle=128)
    # Without this, TMA might read the tile before every thread's stores have reached it.
    mgpu.commit_shared()
    ctx.async_copy(src_ref=after, dst_ref=out, gmem_slice=(columns, rows), swizzle=128)


@jax.jit
def transpose(x):
    grid = (mgpu.ceil_div(x.shape[0], TILE), mgpu.ceil_div(x.shape[1], TILE), 1)
    tile, result = jax.ShapeDtypeStruct((TILE, TILE), x.dtype), jax.ShapeDtypeStruct(x.shape[::-1], x.dtype)
    scratch = (tile, tile, mgpu.Barrier(arrival_count=1))
    return mgpu.as_gpu_kernel(transpose_kernel, grid, (128, 1, 1), x, result, scratch)(x)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((152, 200)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(transpose(x), x.T)
    print("The transpose is right.")
