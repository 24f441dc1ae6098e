"""Kernels written with MLIR's own builders, so that they test the compiler and not the language."""

import jax
import numpy as np

import mgpu
from mgpu.ir import types
from mgpu.ir.bindings import arith, gpu, ir, memref, vector


def index(number):
    return types.c(number, ir.IndexType.get())


def i32(number):
    return types.c(number, types.integer(32))


def thread():
    return gpu.thread_id(gpu.Dimension.x)


def array(shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def kernel(body, inputs, outputs, threads=1, scratch=(), grid=(1, 1, 1), **options):
    """`body` takes the references alone, and the scratch only if there is any."""

    def with_context(ctx, *refs):
        body(*(refs[:-1] if scratch == () else refs))

    return mgpu.as_gpu_kernel(with_context, grid, (threads, 1, 1), inputs, outputs, scratch, **options)


def run(body, inputs, outputs, **options):
    return jax.tree.map(np.asarray, kernel(body, inputs, outputs, **options)(*inputs))


def elementwise_kernel(functions, inputs, dtype, lanes=0):
    """Row `i` of the result is `functions[i]` of the inputs, taken as scalars or as vectors of `lanes`."""
    (length,), width = inputs[0].shape, lanes or 1

    def body(*refs):
        *sources, result = refs
        start = arith.muli(thread(), index(width))
        if lanes:
            operands = [vector.load(ir.VectorType.get((lanes,), r.type.element_type), r, [start]) for r in sources]
        else:
            operands = [memref.load(ref, [start]) for ref in sources]
        for row, function in enumerate(functions):
            (vector if lanes else memref).store(function(*operands), result, [index(row), start])

    return kernel(body, tuple(inputs), array((len(functions), length), dtype), threads=length // width)


def elementwise(functions, inputs, dtype, lanes=0):
    return np.asarray(elementwise_kernel(functions, inputs, dtype, lanes)(*inputs))


def shaped_like(value, dtype):
    """The type with `value`'s shape and these elements."""
    element = types.dtype_to_ir_type(dtype)
    return ir.VectorType.get(value.type.shape, element) if isinstance(value.type, ir.VectorType) else element
