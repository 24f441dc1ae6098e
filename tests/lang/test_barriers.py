import jax
import numpy as np
import pytest
from one_kernel import array, build, counting, run

import mgpu


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_wait_tracks_the_phase_of_each_barrier_in_an_array(target):
    if target == "sm_80" and jax.default_backend() != "cpu":
        pytest.skip("needs the simulator")

    def body(ctx, out, scratch):
        cells, barriers = scratch
        thread, value = mgpu.thread_idx(), mgpu.Variable(mgpu.thread_idx())
        with mgpu.loop(90) as step:
            mgpu.memref_store(value.get(), cells, (step % 2, thread))
            barriers[step % 40].arrive(2)
            barriers[step % 40].wait()
            value.set(mgpu.memref_load(cells, (step % 2, (thread + 1) % 128)))
        mgpu.memref_store(value.get(), out, thread)

    with mgpu.target(target):
        result = run(body, (), array((128,)), (array((2, 128)), mgpu.Barrier(256, num_barriers=40)))
    np.testing.assert_array_equal(result, (np.arange(128) + 90) % 128)


@pytest.mark.parametrize("scope", list(mgpu.ThreadSubset))
def test_a_successful_test_counts_as_a_wait(scope):
    def body(ctx, out, barrier):
        answers = [barrier.test(scope=scope)]
        mgpu.block_barrier()
        barrier.arrive()
        mgpu.block_barrier()
        answers += [barrier.test(scope=scope), barrier.test(scope=scope)]
        for row, answer in enumerate(answers):
            mgpu.memref_store(answer.astype(np.int32), out, (row, mgpu.thread_idx()))

    np.testing.assert_array_equal(run(body, (), array((3, 128)), mgpu.Barrier(128)).T, [[0, 1, 0]] * 128)


def test_a_named_barrier_hands_data_to_another_warpgroup():
    def body(ctx, out, scratch):
        cells, ready = scratch
        thread = mgpu.thread_idx()
        with mgpu.when(mgpu.warpgroup_idx() == 1):
            mgpu.memref_store(thread, cells, thread - 128)
            ready[1].arrive()
        with mgpu.when(mgpu.warpgroup_idx() == 0):
            ready[1].arrive_and_wait()
            mgpu.memref_store(mgpu.memref_load(cells, thread), out, thread)

    result = run(body, (), array((128,)), (array((128,)), mgpu.CtaBarrier(256, 2)), threads=256)
    np.testing.assert_array_equal(result, np.arange(128, 256))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_block_reads_its_neighbours_shared_memory(dim):
    def body(ctx, out, scratch):
        cells, barrier = scratch
        thread = mgpu.thread_idx()
        mgpu.memref_store(mgpu.block_idx(), cells, thread)
        barrier.arrive()
        barrier.wait()
        theirs = mgpu.get_cluster_ref(cells, dim, 1 - mgpu.cluster_idx(dim))
        mgpu.memref_store(mgpu.memref_load(theirs, 127 - thread), out, (mgpu.block_idx(), thread))

    scratch = (array((128,)), mgpu.ClusterBarrier((dim,)))
    result = run(body, (), array((4, 128)), scratch, blocks=(2, 2, 1), cluster=(2, 2, 1))
    np.testing.assert_array_equal(result.T, [np.arange(4) ^ (1 << dim)] * 128)


@pytest.mark.parametrize("steps", [0, 1, 11])
def test_a_ring_feeds_every_consumer_of_a_cluster(steps):
    def body(ctx, x, out, ring):
        def produce():
            with mgpu.when(mgpu.warp_idx() == 8), mgpu.loop(steps) as step:
                slot = ring.produce()
                ctx.async_copy(src_ref=x, dst_ref=slot.buffers, gmem_slice=step, barrier=slot.full, collective="x")

        def consume():
            total = mgpu.Variable(0.0)
            with mgpu.loop(steps):
                total.set(2 * total.get() + mgpu.memref_load(ring.consume().buffers, mgpu.thread_idx()))
                ring.release()
            mgpu.memref_store(total.get(), out, (mgpu.block_idx(), mgpu.thread_idx()))

        mgpu.if_else(mgpu.warpgroup_idx() == 2, produce, consume)

    x = counting((11, 256))
    ring = mgpu.Ring(x[0], stages=3, consumers=2, collective_dims=("x",))
    result = run(body, (x,), x[:2], ring, threads=384, blocks=2, cluster=(2, 1, 1))
    np.testing.assert_array_equal(result, [2.0 ** np.arange(steps)[::-1] @ x[:steps]] * 2)


@pytest.mark.parametrize(
    "scratch, use, error, message",
    [
        (lambda: mgpu.Barrier(0), None, ValueError, "arrival_count must be"),
        (lambda: mgpu.Barrier(1, 2), lambda b: b.wait(), ValueError, "single barrier"),
        (lambda: mgpu.Barrier(1, 2), lambda b: b[2], IndexError, "out of bounds"),
        (lambda: mgpu.Barrier(1), lambda b: b.arrive_expect_tx(1 << 20), ValueError, "bytes counted"),
        (lambda: mgpu.Barrier(1), lambda b: b.remap_to_cluster("x", 0).wait(), ValueError, "only on its own"),
        (lambda: mgpu.Ring(array((4,)), 2, consumers=2), None, ValueError, "2 warpgroups.*the block has 1"),
        (lambda: mgpu.Semaphore(2), lambda s: s[np.int64(2)], IndexError, "out of bounds"),
        (lambda: mgpu.CtaBarrier(100), None, ValueError, "multiple of 32"),
        (lambda: mgpu.CtaBarrier(128, 15), None, ValueError, "only 14 available"),
    ],
)
def test_bad_barriers_are_refused(scratch, use, error, message):
    with pytest.raises(error, match=message):
        build(lambda ctx, barrier: use(barrier), scratch=scratch())
