import numpy as np

import mgpu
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
