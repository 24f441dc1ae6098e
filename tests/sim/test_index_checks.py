"""An index past its own reference is a finding, even where the address is that of some other element."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from one_kernel import array, build

import mgpu
from mgpu import FragmentedArray, ds, memref_load, memref_slice, memref_store
from mgpu.ir.bindings import arith, llvm, memref, vector
from mgpu.ir.bindings import ir as mlir
from mgpu.ir.values import getelementptr, vector_of
from mgpu.lang.core.scalars import index

MATRIX = np.zeros((256, 128), np.int32)
TILE = array((8, 128))


@pytest.fixture(autouse=True)
def _in_the_simulator():
    with jax.default_device("cpu"):
        yield


def findings(body, n, scratch=(), matrix=MATRIX, **options):
    """Runs `body(ctx, n, x, scratch)`, where n is known only at run time."""

    def kernel(ctx, number, x, scratch):
        body(ctx, memref_load(number), x, scratch)

    built = build(kernel, [array(())], (), scratch, inout_shape=(matrix,), **options)
    return [f for f in mgpu.sim.check(built, np.int32(n), matrix).findings if f.kind == "out-of-bounds"]


def expect(body, last_good, first_bad, message, *arguments, **options):
    assert not findings(body, last_good, *arguments, **options)
    (finding,) = findings(body, first_bad, *arguments, **options)
    lines, start = inspect.getsourcelines(body)
    assert message in finding.message
    assert finding.locations[0].file == __file__ and start <= finding.locations[0].line < start + len(lines)
    return finding


def zeros(*shape):
    return FragmentedArray.splat(mgpu.c(0, np.int32), shape, is_signed=True)


def test_a_stray_into_the_next_shared_buffer():
    def body(ctx, n, x, scratch):
        memref_store(1, scratch[0], mgpu.thread_idx() + n)

    scratch = array((256,)), array((256,))
    text = "thread 127 of block (0, 0, 0) uses index 256 in dimension 0 of scratch[0], whose shape is (256,)"
    assert not expect(body, 128, 129, text, scratch).fatal


@pytest.mark.parametrize("good, bad", [(127, 128), (0, -1)])
def test_a_stray_into_the_next_row(good, bad):
    def body(ctx, n, x, _):
        memref_load(x, (3, n))

    expect(body, good, bad, f"index {bad} in dimension 1 of in-out 0 (x), whose shape is (256, 128)")


def test_an_index_that_also_leaves_the_buffer_is_one_fatal_finding():
    def body(ctx, n, x, _):
        memref_store(0, x, (n, 0))

    finding = expect(body, 255, 256, "index 256 in dimension 0")
    assert finding.fatal and "The kernel stops there" in finding.message


def test_an_index_past_a_view_but_inside_its_parent():
    def body(ctx, n, x, _):
        memref_load(memref_slice(x, (ds(8, 4), ds(0, 16))), (n, 0))

    expect(body, 3, 4, "index 4 in dimension 0 of a view of in-out 0 (x), whose shape is (4, 16)")


def test_a_view_may_reach_past_the_end_while_its_accesses_do_not():
    def body(ctx, n, x, _):
        memref_slice(x, n + 1000)
        memref_load(memref_slice(x, (0, ds(n - n + 120, 16))), n)

    expect(body, 7, 8, "index 128 in dimension 1 of in-out 0 (x)")


def test_coordinates_are_followed_through_transposes_and_reshapes():
    def body(ctx, n, x, _):
        window = memref_slice(x, (ds(0, 8), ds(n - n + 100, 32)))
        memref_load(mgpu.memref_transpose(mgpu.memref_unfold(window, 1, (4, 8)), (2, 0, 1)), (n, 5, 3))

    def folded(ctx, n, x, _):
        window = memref_slice(mgpu.memref_reshape(x, (2, 128, 128)), (0, ds(n - n + 126, 4)))
        memref_load(mgpu.memref_fold(window, 0, 2), n)

    expect(body, 3, 4, "index 128 in dimension 1 of in-out 0 (x)")
    expect(folded, 255, 256, "index 128 in dimension 1 of a view")


def test_whole_arrays():
    def load(ctx, n, x, _):
        FragmentedArray.load_strided(memref_slice(x, (ds(0, 8), ds(n, 64))), is_signed=True)

    def store(ctx, n, x, scratch):
        zeros(128).store_untiled(memref_slice(scratch[0], n))

    expect(load, 64, 65, "indices 65..128 in dimension 1 of in-out 0 (x)")
    expect(store, 7, 8, "index 8 in dimension 0 of scratch[0]", (TILE, TILE))


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("layout", [mgpu.WGMMA_LAYOUT, mgpu.WGStridedFragLayout((64, 32), 4)])
def test_a_mask_must_cover_what_lies_outside(dim, layout):
    def body(ctx, n, x, _):
        start = n - n + 128 - 21
        half = memref_slice(x, ds(0, 128))
        window = memref_slice(half, (ds(start * (1 - dim), 64), ds(start * dim, 32)))
        mask = FragmentedArray.broadcasted_iota(mgpu.c(0, np.int32).type, (64, 32), dim, layout, is_signed=True) < n
        FragmentedArray.load_untiled(window, layout=layout, is_signed=True, optimized=False, mask=mask)

    expect(body, 21, 22, f"128 in dimension {dim}")


def test_gathered_rows():
    def body(ctx, n, x, _):
        rows = FragmentedArray.splat(n, (8,), is_signed=True)
        FragmentedArray.load_strided(memref_slice(x, ds(0, 16)), is_signed=True, rows=rows)

    expect(body, 15, 16, "index 16 in dimension 0 of a view")


def test_barrier_arrays():
    def body(ctx, n, x, scratch):
        scratch[0][n].arrive()
        scratch[0][n + 100].arrive(predicate=n < 0)

    expect(body, 1, 2, "index 2 of scratch[0], which has 2 barriers", (mgpu.Barrier(128, 2), mgpu.Barrier(128, 2)))


def test_arrays_of_named_barriers():
    def body(ctx, n, x, scratch):
        scratch[0][n].arrive_and_wait()
        scratch[0][n + 100].arrive(predicate=n < 0)

    barriers = mgpu.CtaBarrier(128, 2)
    expect(body, 1, 2, "index 2 in dimension 0 of scratch[0], whose shape is (2,)", (barriers, barriers))


def test_a_stray_into_the_next_tensor_memory():
    def body(ctx, n, x, scratch):
        scratch[1].slice(slice(None), ds(n * 32, 64)).slice(slice(None), ds(0, 32)).load()

    matrix = mgpu.TMEM((128, 64), np.float32)
    with mgpu.target("sm_100a"):
        expect(body, 1, 2, "indices 64..95 in dimension 1 of scratch[1], whose shape is (128, 64)", (matrix,) * 3)


def test_the_shared_side_of_a_copy_but_not_a_box_past_the_edge():
    def body(ctx, n, x, scratch):
        slots, _, loaded = scratch
        ctx.async_copy(src_ref=x, dst_ref=memref_slice(slots, n), gmem_slice=ds(n + 252, 8), barrier=loaded)
        loaded.wait()

    expect(body, 1, 2, "index 2 in dimension 0 of scratch[0]", (array((2, 8, 128)), TILE, mgpu.Barrier(1)))


@pytest.mark.parametrize("implementation", list(mgpu.AsyncCopyImplementation))
def test_a_broken_promise_to_stay_in_bounds(implementation):
    def body(ctx, n, x, scratch):
        options = {"oob_mode": mgpu.OOBFillMode.PROMISE_IN_BOUNDS, "implementation": implementation}
        ctx.async_copy(src_ref=x, dst_ref=scratch[0], gmem_slice=(0, ds(n * 4, 64)), barrier=scratch[1], **options)
        scratch[1].wait()

    expect(body, 16, 17, "indices 68..131 in dimension 1", (array((64,)), mgpu.Barrier(1)))


def test_an_operand_of_the_tensor_cores():
    def body(ctx, n, x, scratch):
        a, b = (memref_slice(ref, n) for ref in scratch[:2])
        mgpu.wgmma(mgpu.WGMMAAccumulator.zero(64, 64), a, b)
        mgpu.wgmma_commit()
        mgpu.wgmma_wait(0)

    tiles = array((2, 1, 1, 64, 64), jnp.bfloat16)
    with mgpu.target("sm_90a"):
        expect(body, 1, 2, "index 2 in dimension 0 of scratch[", (tiles, tiles, tiles))


def test_a_peers_shared_memory():
    def body(ctx, n, x, scratch):
        memref_store(1, mgpu.get_cluster_ref(memref_slice(scratch[0], n), "x", 1), 0)

    expect(body, 7, 8, "index 8 in dimension 0 of scratch[0]", (TILE, TILE), blocks=2, cluster=(2, 1, 1))


def test_pointers_and_unchecked_views_stay_in_their_array():
    def pointer(ctx, n, x, scratch):
        llvm.store(n, getelementptr(mgpu.memref_ptr(scratch[0]), [n], n.type))

    def reinterpreted(ctx, n, x, scratch):
        memref_store(1, mgpu.memref_reinterpret(scratch[0], (2000,), (1,)), n)

    for body in (pointer, reinterpreted):
        expect(body, 1023, 1024, "bytes 4096..4099 of scratch[0], which has 4096 bytes", (TILE, TILE))


def test_a_view_that_a_loop_or_a_branch_carries():
    def selected(ctx, n, x, scratch):
        memref_store(1, arith.select(n > 3, memref_slice(scratch[0], n), memref_slice(scratch[1], n - 4)), 0)

    def sliding(ctx, n, x, scratch):
        @mgpu.fori(3, memref_slice(scratch[0], (2, ds(n - n, 16))))
        def loop(i, window):
            memref_store(1, window, n)
            return memref_slice(scratch[0], (2, ds(60 * (i + 1), 16)))

    for body in (selected, sliding):
        expect(body, 7, 8, "a view of scratch[0] that lies outside what it was sliced from", (TILE, TILE))


def test_a_pointer_that_a_loop_or_a_selection_carries():
    def walking(ctx, n, x, scratch):
        @mgpu.fori(n, mgpu.memref_ptr(scratch[0]))
        def loop(i, pointer):
            llvm.store(n, pointer)
            return getelementptr(pointer, [128], n.type)

    def selected(ctx, n, x, scratch):
        pointer = llvm.select(n > 3, *map(mgpu.memref_ptr, scratch))
        llvm.store(n, getelementptr(pointer, [128 * (n - 1)], n.type))

    for body in (walking, selected):
        expect(body, 8, 9, "bytes 4096..4099 of scratch[0], which has 4096 bytes", (TILE, TILE))


def test_local_memory():
    def body(ctx, n, x, _):
        first, second = (memref.alloca(mlir.MemRefType.get((4,), n.type), [], []) for _ in range(2))
        memref_store(1, second, n % 4)
        memref_store(1, first, n)
        memref_store(memref_load(first, n % 4) + memref_load(second, n % 4), x, (0, 0))

    expect(body, 3, 4, "index 4 in dimension 0 of a thread's own array")


def test_mlirs_vector_accesses():
    def load(ctx, n, x, _):
        vector.load(mlir.VectorType.get((4,), n.type), x, [index(0), index(n)])

    def masked(ctx, n, x, _):
        mask = vector_of([n > lane for lane in range(4)])
        vector.maskedstore(x, [index(0), index(126)], mask, vector_of([n] * 4))

    expect(load, 124, 125, "indices 125..128 in dimension 1")
    expect(masked, 2, 3, "index 128 in dimension 1")


@pytest.mark.parametrize("through_pointer", [False, True])
def test_a_stray_into_the_next_example(through_pointer):
    def body(ctx, x, out, _):
        n = memref_load(x, 0)
        pointer = getelementptr(mgpu.memref_ptr(x), [n], n.type)
        memref_store(llvm.load(n.type, pointer) if through_pointer else memref_load(x, n), out)

    kernel, batch = jax.vmap(build(body, [array((4,))], array(()))), np.full((3, 4), 3, np.int32)
    assert not mgpu.sim.check(kernel, batch).findings
    batch[1, 0] = 4
    (finding,) = mgpu.sim.check(kernel, batch).findings
    assert finding.kind == "out-of-bounds" and "of input 0 (x)" in finding.message


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_checks_leave_a_matmuls_variables_in_registers(target):
    a = array((256, 256), jnp.bfloat16)
    with mgpu.target(target):
        text = jax.jit(mgpu.ops.matmul).lower(a, a).as_text()
    assert "check.index" in text and "st.local" not in text


def test_the_gpu_and_exports_get_no_checks():
    kernel = build(
        lambda ctx, x, out, _: memref_store(memref_load(x, memref_load(x, 0)), out), [array((4,))], array(())
    )
    (compiled,) = mgpu.compile(kernel, array((4,)))
    assert "check." not in compiled.ptx
    assert "check.index" in kernel.lower(array((4,))).as_text()
    export = jax.export.export(kernel, disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("mgpu_kernel")])
    assert "check.index" not in export(array((4,))).mlir_module()


def random_views(rng, zero, ref):
    """Returns a random chain of views, and which of the last one's elements lie inside all of them."""
    inside = np.ones(ref.type.shape, bool)
    for _ in range(rng.integers(1, 5)):
        shape, dim = inside.shape, rng.integers(inside.ndim)
        step = rng.choice(["slice", "slice", "index", "transpose", "unfold"])
        if step == "transpose":
            order = rng.permutation(inside.ndim).tolist()
            ref, inside = mgpu.memref_transpose(ref, order), inside.transpose(order)
        elif step == "unfold" and shape[dim] % 2 == 0 and shape[dim] > 2 and 1 not in shape:
            ref = mgpu.memref_unfold(ref, int(dim), (2, None))
            inside = inside.reshape(ref.type.shape)
        else:
            drops = step == "index" and inside.ndim > 1
            length = 1 if drops else int(rng.integers(2, shape[dim] + 1))
            start = int(rng.integers(-1, shape[dim] - length + 2))
            taken = np.pad(inside, [(1, 1) if d == dim else (0, 0) for d in range(inside.ndim)])
            inside = taken.take(start + 1 if drops else np.arange(length) + start + 1, dim)
            ref = memref_slice(ref, (*[slice(None)] * dim, zero + start if drops else ds(zero + start, length)))
    return ref, inside


@pytest.mark.parametrize("seed", range(40))
def test_random_views_agree_with_numpy(seed):
    """A masked load is reported exactly if the mask lets through an element that NumPy finds outside."""
    rng, expected = np.random.default_rng(seed), []

    def body(ctx, n, x, _):
        middle = memref_slice(mgpu.memref_reshape(x, (32, 32, 32)), (ds(8, 4), ds(8, 6), ds(8, 8)))
        view, inside = random_views(rng, n, middle)
        if seed % 4 == 0:
            FragmentedArray.load_strided(view, is_signed=True)
            return expected.append(not inside.all())
        if seed % 4 == 1:
            position = tuple(int(rng.integers(size)) for size in inside.shape)
            memref_load(view, position)
            return expected.append(not inside[position])
        wanted = inside.copy()
        if seed % 4 == 2 and not inside.all():
            wanted.flat[rng.choice(np.flatnonzero(~inside))] = True
        first = memref_slice(mgpu.memref_fold(x, 0, 2), ds(0, wanted.size))
        flags = FragmentedArray.load_strided(mgpu.memref_reshape(first, wanted.shape), is_signed=True)
        FragmentedArray.load_strided(view, is_signed=True, mask=flags != 0)
        matrix.flat[: wanted.size] = wanted.flat
        expected.append(bool((wanted & ~inside).any()))

    matrix = MATRIX.copy()
    assert [bool(findings(body, 0, matrix=matrix))] == expected
