import jax.numpy as jnp
import numpy as np
import pytest
from raw_kernels import array, i32, index, kernel, run, thread

import mgpu
from mgpu.ir import types, values
from mgpu.ir.bindings import arith, ir, llvm, memref, scf, vector

CUBE = np.arange(4 * 6 * 8, dtype=np.int32).reshape(4, 6, 8)


def copy_all(source, destination):
    for position in np.ndindex(*source.type.shape):
        indices = [index(i) for i in position]
        memref.store(memref.load(source, indices), destination, indices)


def strided(shape, strides, offset=0):
    return ir.MemRefType.get(shape, types.integer(32), ir.StridedLayoutAttr.get(offset, strides))


def dynamic_slice(ref):
    one = arith.addi(thread(), index(1))
    result = strided([2, 3], [48, 2], ir.ShapedType.get_dynamic_size())
    return memref.subview(ref, [one, 5, 1], [2, 1, 3], [1, 1, 2], result_type=result)


VIEWS = [
    (dynamic_slice, CUBE[1:3, 5, 1:7:2]),
    (
        lambda ref: memref.transpose(strided([3, 2], [2, 48], -(2**63)), dynamic_slice(ref), permutation([1, 0])),
        CUBE[1:3, 5, 1:7:2].T,
    ),
    (lambda ref: memref.collapse_shape(contiguous([4, 48]), ref, [[0], [1, 2]]), CUBE.reshape(4, 48)),
    (
        lambda ref: memref.expand_shape(contiguous([4, 2, 3, 8]), ref, [[0], [1, 2], [3]], [], [4, 2, 3, 8]),
        CUBE.reshape(4, 2, 3, 8),
    ),
    (lambda ref: memref.reinterpret_cast(strided([3], [7], 5), ref, [], [], [], [5], [3], [7]), [5, 12, 19]),
    (lambda ref: values.ptr_as_memref(values.memref_ptr(dynamic_slice(ref)), strided([2], [1], 9)), [89, 90]),
]


def contiguous(shape):
    return ir.MemRefType.get(shape, types.integer(32))


def permutation(order):
    return ir.AffineMap.get_permutation(order)


@pytest.mark.parametrize("view, expected", VIEWS)
def test_views(view, expected):
    result = run(lambda x, out: copy_all(view(x), out), (CUBE,), array(np.shape(expected)))
    np.testing.assert_array_equal(result, expected)


def test_metadata():
    def body(x, out):
        view = dynamic_slice(x)
        for i, number in enumerate([*memref.extract_strided_metadata(view)[1:], memref.dim(view, index(1))]):
            memref.store(arith.index_cast(types.integer(32), number), out, [index(i)])

    assert run(body, (CUBE,), array((6,))).tolist() == [89, 2, 3, 48, 2, 3]


def test_references_cross_branches():
    def body(x, out):
        one_row = strided([8], [1], ir.ShapedType.get_dynamic_size())
        rows = [memref.subview(x, [thread(), row, 0], [1, 1, 8], [1, 1, 1], result_type=one_row) for row in (2, 3)]
        first = arith.cmpi(arith.CmpIPredicate.eq, thread(), index(0))
        memref.store(memref.load(arith.select(first, *rows), [index(1)]), out, [thread()])

    assert run(body, (CUBE,), array((2,)), threads=2).tolist() == [CUBE[0, 2, 1], CUBE[1, 3, 1]]


@pytest.mark.parametrize("length", [8, 64])
def test_threads_share_the_bytes_of_a_4_bit_array(length):
    def body(x, out):
        memref.store(memref.load(x, [thread()]), out, [arith.subi(index(length - 1), thread())])

    x = (np.arange(length) % 16 - 8).astype(jnp.int4)
    np.testing.assert_array_equal(run(body, (x,), x, threads=length), x[::-1])


def test_4_bit_vector_from_the_middle_of_a_byte():
    def body(x, out):
        loaded = vector.load(ir.VectorType.get((8,), x.type.element_type), x, [arith.addi(thread(), index(3))])
        vector.store(loaded, out, [index(0)])

    x = np.arange(-8, 8).astype(jnp.int4)
    np.testing.assert_array_equal(run(body, (x,), array((8,), jnp.int4)), x[3:11])


def test_masked_lanes_touch_no_memory():
    def body(x, out):
        ty = ir.VectorType.get((4,), types.integer(32))
        mask = vector.create_mask(ir.VectorType.get((4,), types.integer(1)), [arith.addi(thread(), index(3))])
        vector.store(vector.maskedload(ty, x, [index(0)], mask, types.c(-1, ty)), out, [index(0)])

    assert run(body, (np.array([5, 6, 7], np.int32),), array((4,))).tolist() == [5, 6, 7, -1]


def test_stack_array_with_run_time_index():
    def body(out):
        squares = memref.alloca(contiguous([8]), [], [])
        for i in scf.for_(8):
            memref.store(arith.index_cast(types.integer(32), arith.muli(i, i)), squares, [i])
            scf.yield_([])
        memref.store(memref.load(squares, [thread()]), out, [thread()])

    assert run(body, (), array((8,)), threads=8).tolist() == [i * i for i in range(8)]


def test_atomics():
    def body(counts):
        memref.atomic_rmw(arith.AtomicRMWKind.addi, i32(2), counts, [index(0)])
        second = values.getelementptr(values.memref_ptr(counts), [1], types.integer(32))
        me = arith.index_cast(types.integer(32), thread())
        llvm.atomicrmw(llvm.AtomicBinOp.max, second, me, llvm.AtomicOrdering.monotonic, syncscope="device")

    counts = np.zeros(2, np.int32)
    assert kernel(body, (), (), threads=96, inout_shape=counts)(counts)[0].tolist() == [192, 95]


def test_global_offsets_take_64_bits_and_shared_ones_32():
    def body(x, out, shared):
        memref.store(memref.load(x, [thread(), index(0)]), shared, [thread()])
        mgpu.block_barrier()
        memref.store(memref.load(shared, [index(3)]), out, [])

    x = array((4, 2**31), np.int8)
    (compiled,) = mgpu.compile(kernel(body, (x,), array((), np.int8), threads=4, scratch=array((4,), np.int8)), x)
    assert "shl.b64" in compiled.ptx or "mul.wide.u32" in compiled.ptx
    assert "st.shared.b8 \t[%r" in compiled.ptx and "st.shared.b8 \t[%rd" not in compiled.ptx
    assert ".extern .shared .align 1024" in compiled.ptx
