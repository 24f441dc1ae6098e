"""Doubles a matrix of any height and width, moving its tiles with the Tensor Memory Accelerator.

TMA fills what lies past the edges with zeros on the way in, and drops it on the way out, so there are no masks.
"""

import jax
import numpy as np

import mgpu

TILE = 64


def double_kernel(ctx, x, out, scratch):
    tile, loaded = scratch
    window = (mgpu.ds(mgpu.block_idx("x") * TILE, TILE), mgpu.ds(mgpu.block_idx("y") * TILE, TILE))
    ctx.async_copy(src_ref=x, dst_ref=tile, gmem_slice=window, barrier=loaded)
    loaded.wait()
    (2 * mgpu.FragmentedArray.load_strided(tile)).store_untiled(tile)
    # Without this, TMA might read the tile before every thread's stores have reached it.
    mgpu.commit_shared()
    ctx.async_copy(src_ref=tile, dst_ref=out, gmem_slice=window)


@jax.jit
def double(x):
    grid = (mgpu.ceil_div(x.shape[0], TILE), mgpu.ceil_div(x.shape[1], TILE), 1)
    scratch = (jax.ShapeDtypeStruct((TILE, TILE), x.dtype), mgpu.Barrier(arrival_count=1))
    return mgpu.as_gpu_kernel(double_kernel, grid, (128, 1, 1), x, x, scratch)(x)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((150, 200), np.float32)
    np.testing.assert_array_equal(double(x), 2 * x)
    print("The copy is right.")
