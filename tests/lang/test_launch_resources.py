import json

import jax
import numpy as np
import pytest
from jaxlib.mlir.dialects import arith, gpu, nvvm
from one_kernel import array, build, counting, run

import mgpu


def nothing(ctx, *refs):
    pass


@pytest.mark.parametrize(
    "options, message",
    [
        ({"blocks": (1, 70000, 1)}, "`grid` must lie between"),
        ({"blocks": (2, 2)}, "three static integers"),
        ({"threads": 0}, "`block` must lie between"),
        ({"blocks": 3, "cluster": (2, 1, 1)}, "must divide the grid"),
        ({"blocks": (8, 4, 1), "cluster": (8, 4, 1)}, "at most 16 blocks"),
    ],
)
def test_bad_launch_shapes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(nothing, **options)


def test_too_much_shared_memory_lists_each_buffer_and_the_limit():
    scratch = {"keys": array((200, 256)), "values": array((100, 256)), "ready": mgpu.Barrier(1)}
    with pytest.raises(
        ValueError, match=r"(?s)limit on sm_90a is 232,448.*204,800 .*'keys'.*102,400 .*'values'.*Barrier"
    ):
        with mgpu.target("sm_90a"):
            build(nothing, scratch=scratch)
    with mgpu.artificial_shared_memory_limit(1000), pytest.raises(ValueError, match="is 1,000"):
        build(nothing, scratch=array((256,)))


def test_members_of_a_union_share_memory_but_not_barriers():
    def body(ctx, out, scratch):
        (words, first), (floats, second) = scratch
        thread = mgpu.thread_idx()
        mgpu.memref_store(thread.astype(np.float32), floats, thread)
        for barrier in (first, second):
            barrier.arrive()
            barrier.wait()
        mgpu.memref_store(mgpu.memref_load(words, 127 - thread), out, thread)

    members = [(array((40000,), dtype), mgpu.Barrier(128)) for dtype in (np.int32, np.float32)]
    result = run(body, (), array((128,)), mgpu.Union(members))
    np.testing.assert_array_equal(result.view(np.float32), np.arange(128)[::-1])


def reallocating(*requests):
    def body(ctx, out, _):
        for warpgroup, (count, action) in enumerate(requests):
            with mgpu.when(mgpu.warpgroup_idx() == warpgroup):
                mgpu.set_max_registers(count, action=action)
                mgpu.memref_store(count, out, mgpu.thread_idx())

    return build(body, (), array((128 * len(requests),)), threads=128 * len(requests))


def test_registers_move_between_warpgroups():
    kernel = reallocating((40, "decrease"), (232, "increase"), (232, "increase"))
    np.testing.assert_array_equal(kernel(), np.repeat([40, 232, 232], 128))
    assert "USETMAXREG" in mgpu.compile(kernel)[0].sass


def test_an_overdraft_of_registers_is_refused_with_the_sum_and_the_limit():
    with pytest.raises(ValueError, match=r"40 \+ 240 \+ 240 = 520 .* limit is 504"):
        reallocating((40, "decrease"), (240, "increase"), (240, "increase"))

    def raw(ctx, _):
        thread = gpu.thread_id(gpu.Dimension.x)
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.uge, thread, mgpu.c(128, thread.type))):
            nvvm.setmaxregister(232, nvvm.SetMaxRegisterAction.increase)

    with pytest.raises(ValueError, match=r"168 \+ 232 \+ 232 = 632"):
        build(raw, threads=384)


def test_workspace_and_semaphores_start_every_launch_at_zero():
    blocks = 6

    def body(ctx, x, out, scratch):
        sums, done = scratch
        row = mgpu.FragmentedArray.load_strided(mgpu.memref_slice(x, mgpu.block_idx()))
        row.store_untiled(sums, atomic="add")
        mgpu.warpgroup_barrier()
        done[1].signal(1, predicate=mgpu.single_thread_predicate())
        with mgpu.when(mgpu.block_idx() == blocks - 1):
            done[1].wait(2)
            done[1].wait(blocks - 2, decrement=False)
            mgpu.FragmentedArray.load_strided(sums).store_untiled(out)

    x = counting((blocks, 128))
    kernel = build(body, (x,), x[0], (mgpu.Workspace((128,), np.float32), mgpu.Semaphore(2)), blocks=blocks)
    twice = jax.jit(lambda x: jax.lax.map(kernel, jax.numpy.stack([x, 2 * x])))
    for _ in range(2):
        np.testing.assert_array_equal(twice(x), [x.sum(0), 2 * x.sum(0)])


def test_other_gpus_are_refused_by_name():
    with pytest.raises(NotImplementedError, match="to_remote reaches another GPU"):
        build(lambda ctx, x, _: ctx.to_remote(x, 1), (array((4,)),))


def profile(folder, entries):
    def body(ctx, out, _):
        with ctx.named_region('the "loop"'), mgpu.loop(3), ctx.named_region("step"):
            mgpu.memref_store(1, out, (mgpu.block_idx(), mgpu.thread_idx()))

    spec = mgpu.profiler.ProfilerSpec(entries, dump_path=folder)
    jax.block_until_ready(build(body, (), array((2, 256)), threads=256, blocks=2, prof_spec=spec)())
    jax.effects_barrier()
    (path,) = folder.iterdir()
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] != "M"]
    tracks = [[event for event in events if event["tid"] == track] for track in {event["tid"] for event in events}]
    assert all(sorted(track, key=lambda event: event["ts"]) == track for track in tracks)
    return [[event["ph"] + event["name"] for event in track] for track in tracks]


def test_the_profiler_writes_nested_regions_for_each_warpgroup(tmp_path):
    assert profile(tmp_path / "new", 64) == [['Bthe "loop"', *["Bstep", "Estep"] * 3, 'Ethe "loop"']] * 4


def test_a_full_profile_is_cut_short_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="entries_per_warpgroup must be 16"):
        assert profile(tmp_path, 4) == [['Bthe "loop"', "Bstep", "Estep", 'Ethe "loop"']] * 4
