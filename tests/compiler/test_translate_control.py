import ctypes

import jax
import numpy as np
import pytest
from raw_kernels import array, i32, index, kernel, run, thread
from target_runs import simulator_only

import mgpu
from mgpu.ir import types
from mgpu.ir.bindings import arith, cf, gpu, ir, memref, nvvm, scf


def me():
    return arith.index_cast(types.integer(32), thread())


def per_thread(function, threads=32, **options):
    return run(lambda out: memref.store(function(), out, [thread()]), (), array((threads,)), threads=threads, **options)


def test_loop_carries_swap():
    def fibonacci():
        loop = scf.ForOp(index(0), thread(), index(1), [i32(0), i32(1)])
        with ir.InsertionPoint(loop.body):
            previous, current = loop.inner_iter_args
            scf.yield_([current, arith.addi(previous, current)])
        return loop.results[0]

    assert per_thread(fibonacci, 8).tolist() == [0, 1, 1, 2, 3, 5, 8, 13]


def test_while_loop():
    def bit_length():
        loop = scf.WhileOp([types.integer(32)] * 2, [me(), i32(0)])
        before, after = (region.blocks.append(*[types.integer(32)] * 2) for region in (loop.before, loop.after))
        with ir.InsertionPoint(before):
            scf.condition(arith.cmpi(arith.CmpIPredicate.ne, before.arguments[0], i32(0)), list(before.arguments))
        with ir.InsertionPoint(after):
            scf.yield_([arith.shrui(after.arguments[0], i32(1)), arith.addi(after.arguments[1], i32(1))])
        return loop.results[1]

    assert per_thread(bit_length).tolist() == [i.bit_length() for i in range(32)]


def test_index_switch():
    def choose():
        switch = scf.IndexSwitchOp([types.integer(32)], thread(), [3, 1])
        for region, number in zip(switch.regions, [-1, 30, 10], strict=True):
            with ir.InsertionPoint(region.blocks[0]):
                scf.yield_([i32(number)])
        return switch.result

    assert per_thread(choose, 5).tolist() == [-1, 10, -1, 30, -1]


def test_unstructured_branches():
    def next_multiple_of_three():
        op = scf.ExecuteRegionOp([types.integer(32)])
        entry = op.region.blocks.append()
        done, again = (op.region.blocks.append(types.integer(32)) for _ in range(2))
        with ir.InsertionPoint(entry):
            cf.br([me()], again)
        with ir.InsertionPoint(again):
            (number,) = again.arguments
            found = arith.cmpi(arith.CmpIPredicate.eq, arith.remui(number, i32(3)), i32(0))
            cf.cond_br(found, [number], [arith.addi(number, i32(1))], done, again)
        with ir.InsertionPoint(done):
            scf.yield_(list(done.arguments))
        return op.result

    assert per_thread(next_multiple_of_three, 5).tolist() == [0, 3, 3, 3, 6]


LANES = np.arange(32)


def odd():
    return arith.trunci(types.integer(1), me())


def shuffled_64_bits():
    high = arith.shli(arith.extui(types.integer(64), me()), types.c(40, types.integer(64)))
    moved = gpu.shuffle(high, i32(1), i32(32), gpu.ShuffleMode.UP)[0]
    return arith.trunci(types.integer(32), arith.shrui(moved, types.c(40, types.integer(64))))


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda: gpu.shuffle(me(), i32(5), i32(32), gpu.ShuffleMode.XOR)[0], LANES ^ 5),
        (shuffled_64_bits, np.maximum(LANES - 1, 0)),
        (lambda: nvvm.ShflOp(i32(-1), me(), i32(7), i32(31), nvvm.ShflKind.idx).result, 7),
        (lambda: nvvm.vote_sync(i32(-1), odd(), nvvm.VoteSyncKind.ballot), np.uint32(0xAAAAAAAA).view(np.int32)),
        (lambda: nvvm.redux_sync(me(), nvvm.ReductionKind.ADD, i32(-1)), LANES.sum()),
        (lambda: nvvm.redux_sync(arith.extui(me().type, nvvm.elect_sync()), nvvm.ReductionKind.ADD, i32(-1)), 1),
    ],
)
def test_warp_instructions(function, expected):
    np.testing.assert_array_equal(per_thread(function), expected)


def test_positions_in_the_launch():
    readers = [
        gpu.block_id,
        gpu.grid_dim,
        gpu.cluster_block_id,
        gpu.cluster_dim_blocks,
        gpu.cluster_id,
        gpu.cluster_dim,
    ]

    def body(out):
        for column, read in enumerate(readers):
            number = arith.index_cast(types.integer(32), read(gpu.Dimension.y))
            memref.store(number, out, [gpu.block_id(gpu.Dimension.y), index(column)])

    result = run(body, (), array((6, 6)), grid=(1, 6, 1), cluster=(1, 2, 1))
    assert result.tolist() == [[block, 6, block % 2, 2, block // 2, 3] for block in range(6)]


def test_ptxas_accepts_the_fences_and_barriers():
    def body(out):
        nvvm.barrier()
        nvvm.barrier(barrier_id=i32(1), number_of_threads=i32(128))
        nvvm.barrier_arrive(i32(128), barrier_id=i32(2))
        nvvm.bar_warp_sync(i32(-1))
        nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)
        nvvm.fence_proxy(nvvm.ProxyKind.async_global)
        nvvm.fence_mbarrier_init()
        nvvm.memory_barrier(nvvm.MemScopeKind.GPU)
        nvvm.cluster_arrive(aligned=True)
        nvvm.cluster_wait()
        nvvm.cp_async_commit_group()
        nvvm.cp_async_wait_group(1)
        nvvm.cp_async_bulk_commit_group()
        nvvm.cp_async_bulk_wait_group(2, read=True)
        nvvm.griddepcontrol(nvvm.GridDepActionKind.wait)
        memref.store(nvvm.read_ptx_sreg_smid(), out, [])

    (compiled,) = mgpu.compile(kernel(body, (), array(()), threads=128), target="sm_90a")
    for text in ("bar.sync 0;", "fence.proxy.async.shared::cta;", "cp.async.bulk.wait_group.read 2;", "%smid"):
        assert text in compiled.ptx


@simulator_only
def test_printf_keeps_text_and_widths(capfd):
    def body():
        wide, narrow = types.c(-(2**40), types.integer(64)), types.c(-3, types.integer(8))
        gpu.printf('"$0" \\ é 100%% %d %lld %.2f\n', wide, narrow, types.c(1.5, ir.BF16Type.get()))

    kernel(body, (), ())()
    jax.effects_barrier()
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr().out == f'"$0" \\ é 100% {-(2**40)} -3 1.50\n'


@simulator_only  # It would end the GPU's context.
def test_failed_assertion_names_its_line():
    def body(out):
        cf.assert_(arith.cmpi(arith.CmpIPredicate.ult, me(), i32(3)), 'too "many" threads')
        memref.store(me(), out, [thread()])

    assert run(body, (), array((3,)), threads=3).tolist() == [0, 1, 2]
    with pytest.raises(Exception, match=rf'(?s)control.py:{body.__code__.co_firstlineno + 1}.*too "many" threads'):
        run(body, (), array((4,)), threads=4)
