"""Input that would end the process inside LLVM, or give a wrong number, is an exception at the user's line."""

import pytest
from raw_kernels import array, i32, index, kernel, thread

import mgpu
from mgpu.ir import types, values
from mgpu.ir.bindings import arith, gpu, ir, llvm, memref, nvvm, vector

REFUSED = [
    (lambda x: ir.Operation.create("other.thing"), NotImplementedError, "cannot compile the op `other.thing`"),
    (lambda x: llvm.call_intrinsic(None, "llvm.nvvm.exit", [], [], []), NotImplementedError, "llvm.call_intrinsic"),
    (lambda x: arith.addi(i32(1), index(1)), ValueError, "IR is invalid.*same type"),
    (lambda x: nvvm.wgmma_fence_aligned(), NotImplementedError, "needs sm_90a.*built for sm_80"),
    (lambda x: nvvm.elect_sync(), NotImplementedError, "needs sm_90a or later"),
    (lambda x: memref.load(x, [index(4)]), IndexError, "Index 4 is out of bounds"),
    (lambda x: types.c(1, ir.VectorType.get((2, 2), types.integer(8))), NotImplementedError, "one dimension"),
    (lambda x: vector.extract(types.c(1, ir.VectorType.get((2,), types.integer(8))), [], [-1]), IndexError, "-1"),
    (lambda x: llvm.mlir_undef(types.pointer_type(9)), NotImplementedError, "Address space 9"),
    (lambda x: memref.alloca(ir.MemRefType.get([2**20], types.integer(8)), [], []), ValueError, "thread's stack"),
    (lambda x: llvm.inline_asm(None, [i32(1)], "x $1;", "r"), ValueError, r"uses `\$1`"),
    (lambda x: llvm.inline_asm(None, [], "x $foo;", ""), ValueError, r"Write `\$\$`"),
    (lambda x: llvm.inline_asm(None, [i32(1)], "x $0;", "z"), ValueError, "constraint 'z'"),
    (lambda x: llvm.inline_asm(None, [i32(1)], "x $0;", "h"), TypeError, "32 bits does not fit"),
    (lambda x: llvm.inline_asm(None, [i32(1)], "x $0;", "r,r"), ValueError, "constraints list 0 and 2"),
    (
        lambda x: llvm.inline_asm(None, [memref.load(x, [thread()])], "x $0;", "n"),
        ValueError,
        "needs an integer constant",
    ),
    (
        lambda x: llvm.inline_asm(None, [], "frobnicate;", "", has_side_effects=True),
        ValueError,
        "ptxas refuses.*frobnicate",
    ),
    (lambda x: arith.sitofp(ir.F32Type.get(), llvm.mlir_undef(types.integer(128))), NotImplementedError, "64 bits"),
    (lambda x: gpu.printf("%d %d", i32(1)), ValueError, "2 conversions for 1 arguments"),
    (lambda x: gpu.printf("%s", i32(1)), TypeError, "with `%s`"),
    (
        lambda x: llvm.atomicrmw(llvm.AtomicBinOp.add, values.memref_ptr(x), i32(1), 2, syncscope="planet"),
        ValueError,
        "not a synchronisation scope",
    ),
]


@pytest.mark.parametrize("body, error, message", REFUSED)
def test_refused_at_the_users_line(body, error, message):
    with pytest.raises(error, match=rf"^\S*test_refusals.py:{body.__code__.co_firstlineno}: .*{message}"):
        mgpu.compile(kernel(body, (), array((4,)), threads=4), target="sm_80")
