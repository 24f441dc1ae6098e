"""A barrier for the whole grid, and the cooperative launch under it."""

import jax
import numpy as np
import pytest
from one_kernel import array, build, run

import mgpu


def rotate_twice(ctx, out, scratch):
    numbers, everyone = scratch
    block, blocks, value = mgpu.block_idx(), out.type.shape[0], mgpu.block_idx()
    for _ in range(2):
        with mgpu.when(mgpu.thread_idx() == 40):
            mgpu.memref_store(value, numbers, block)
        everyone.arrive_and_wait()
        value = mgpu.memref_load(numbers, (block + 1) % blocks)
        everyone.arrive_and_wait()
    with mgpu.single_thread():
        mgpu.memref_store(value, out, block)


def scratch_for(blocks):
    return mgpu.Workspace((blocks,), np.int32, zeroed=False), mgpu.GridBarrier()


@pytest.mark.parametrize("blocks", [1, 7, 200])
def test_each_block_sees_what_all_wrote_before(blocks):
    result = run(rotate_twice, (), array((blocks,)), scratch_for(blocks), threads=64, blocks=blocks)
    np.testing.assert_array_equal(result, np.roll(np.arange(blocks), -2))


@pytest.mark.parametrize(
    ("threads", "smem", "fitting", "limit"),
    [(32, 0, 32, "the limit on blocks"), (1024, 0, 2, "threads"), (32, 100_000, 2, "shared memory")],
)
def test_a_grid_that_cannot_be_resident_is_refused(threads, smem, fitting, limit):
    with mgpu.target("sm_90a"):
        scratch, most = (array((smem,), np.uint8), mgpu.GridBarrier()), fitting * mgpu.current_target().multiprocessors
        build(lambda ctx, scratch: None, scratch=scratch, threads=threads, blocks=most)
        with pytest.raises(ValueError, match=rf"\.py:\d+: .*all {most + 1:,} blocks.*because of {limit}"):
            build(lambda ctx, scratch: None, scratch=scratch, threads=threads, blocks=most + 1)


def test_registers_count_once_ptxas_has_run():
    def copy(ctx, x, out, everyone):
        values = mgpu.FragmentedArray.load_strided(x)
        everyone.arrive_and_wait()
        values.store_untiled(out)

    x = array((128 * 128,), np.float32)
    kernel = build(copy, [x], x, mgpu.GridBarrier(), blocks=8 * mgpu.current_target().multiprocessors)
    with pytest.raises(ValueError, match="registers a thread"):
        mgpu.compile(kernel, x)


def test_a_batch_need_not_be_resident_at_once():
    kernel = build(
        lambda ctx, x, out, s: rotate_twice(ctx, out, s), [array(())], array((3,)), scratch_for(3), threads=64, blocks=3
    )
    np.testing.assert_array_equal(jax.vmap(kernel)(np.zeros(1500, np.int32)), [[2, 0, 1]] * 1500)
