"""Random well-typed tile programs with no layout hints, each with its values in NumPy.

Values are kept to small integers, so that every type holds them exactly and any order of summation agrees.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, scf, vector

import mgpu
from mgpu import dialect

DTYPES = [np.dtype(name) for name in ("float32", "bfloat16", "float16", "int32", "int16")]
SIZES = [8, 16, 24, 32, 64]
LARGEST_VALUE, MOST_ELEMENTS = 100, 4096
BINARY = [
    (np.add, arith.addf, arith.addi),
    (np.subtract, arith.subf, arith.subi),
    (np.multiply, arith.mulf, arith.muli),
    (np.maximum, arith.maximumf, arith.maxsi),
]


@dataclasses.dataclass(eq=False)
class Node:
    kind: str
    value: np.ndarray
    dtype: np.dtype
    build: Callable
    operands: tuple

    @property
    def shape(self):
        return self.value.shape

    @property
    def is_float(self):
        return mgpu.is_signed(self.dtype) is None


def tile(shape, dtype):
    return ir.VectorType.get(shape, mgpu.dtype_to_ir_type(dtype))


def cast(x, old, new):
    if old == new:
        return x
    ty, floats = tile(x.type.shape, new), [mgpu.is_signed(dtype) is None for dtype in (old, new)]
    if floats[0] != floats[1]:
        return (arith.fptosi if floats[0] else arith.sitofp)(ty, x)
    if old.itemsize == new.itemsize:
        return arith.truncf(ty, cast(x, old, DTYPES[0]))
    widen, narrow = (arith.extf, arith.truncf) if floats[0] else (arith.extsi, arith.trunci)
    return (widen if new.itemsize > old.itemsize else narrow)(ty, x)


class Program:
    def __init__(self, seed, length, sizes=SIZES):
        self.rng, self.sizes = np.random.default_rng(seed), sizes
        self.nodes, self.inputs, self.buffers = [], [], []
        self.load((self.pick(sizes), self.pick(sizes)), self.pick(DTYPES))
        steps = [self.binary, self.binary, self.select, self.convert, self.broadcast, self.reduce, self.transpose]
        steps += [self.slice, self.reshape, self.loop, self.branch, self.through_shared_memory, self.wgmma]
        while len(self.nodes) < length:
            self.pick(steps)(self.pick(self.nodes[-6:]))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def add(self, kind, value, dtype, build, *operands):
        self.nodes.append(Node(kind, np.asarray(value), dtype, build, operands))
        return self.nodes[-1]

    def load(self, shape, dtype):
        value, position = self.rng.integers(-4, 5, shape), len(self.inputs)
        self.inputs.append(value.astype(dtype))
        return self.add("load", value, dtype, lambda: dialect.vector_load(self.refs[position]))

    def as_type(self, x, dtype):
        return x if x.dtype == dtype else self.add("cast", x.value, dtype, lambda v: cast(v, x.dtype, dtype), x)

    def small(self, x, limit=7):
        if np.abs(x.value).max() <= limit:
            return x
        whole = self.as_type(x, DTYPES[3])
        masked = self.add("pointwise", x.value & 3, whole.dtype, lambda v: arith.andi(v, mgpu.c(3, v.type)), whole)
        return self.as_type(masked, x.dtype)

    def partner(self, x, shape=None, dtype=None):
        """An earlier tile of that shape if there is one, so that uses meet and disagree."""
        shape, dtype = shape or x.shape, dtype or x.dtype
        alike = [node for node in self.nodes if node.shape == shape and node is not x]
        return self.as_type(self.small(self.pick(alike)), dtype) if alike else self.load(shape, dtype)

    def binary(self, x):
        x, (oracle, *builders) = self.small(x), self.pick(BINARY)
        y = self.partner(x)
        self.add("pointwise", oracle(x.value, y.value), x.dtype, builders[not x.is_float], x, y)

    def select(self, x):
        def build(a, b):
            less = (
                arith.cmpf(arith.CmpFPredicate.OLT, a, b) if x.is_float else arith.cmpi(arith.CmpIPredicate.slt, a, b)
            )
            return arith.select(less, a, mgpu.c(1, a.type))

        y = self.partner(x)
        self.add("pointwise", np.where(x.value < y.value, x.value, 1), x.dtype, build, x, y)

    def convert(self, x):
        self.as_type(self.small(x, LARGEST_VALUE), self.pick(DTYPES))

    def broadcast(self, x):
        position = int(self.rng.integers(len(x.shape) + 1))
        shape = (*x.shape[:position], self.pick([2, *self.sizes]), *x.shape[position:])
        dims = [dim for dim in range(len(shape)) if dim != position]
        if math.prod(shape) <= MOST_ELEMENTS and len(shape) <= 3:
            value = np.broadcast_to(np.expand_dims(x.value, position), shape)
            self.add("broadcast", value, x.dtype, lambda v: dialect.broadcast_in_dim(tile(shape, x.dtype), v, dims), x)

    def reduce(self, x):
        if len(x.shape) < 2:
            return self.broadcast(x)
        axis, kinds = int(self.rng.integers(len(x.shape))), vector.CombiningKind
        if self.pick([True, False]):
            x, kind = self.as_type(self.small(x), self.pick(DTYPES[::3])), kinds.ADD
        else:
            kind = kinds.MAXIMUMF if x.is_float else kinds.MAXSI
        value = x.value.sum(axis) + 1 if kind == kinds.ADD else np.maximum(x.value.max(axis), 1)

        def build(v):
            return vector.multi_reduction(kind, v, mgpu.c(1, tile(value.shape, x.dtype)), [axis])

        return self.add("reduce", value, x.dtype, build, x)

    def transpose(self, x):
        order = self.rng.permutation(len(x.shape)).tolist()
        value = x.value.transpose(order)
        self.add("transpose", value, x.dtype, lambda v: vector.transpose(tile(value.shape, x.dtype), v, order), x)

    def reshape(self, x):
        shape = self.pick([x.shape[::-1], (x.value.size,), (*x.shape, 1)[-3:] if len(x.shape) < 3 else x.shape])
        self.add("reshape", x.value.reshape(shape), x.dtype, lambda v: vector.shape_cast(tile(shape, x.dtype), v), x)

    def slice(self, x):
        sizes = [self.pick([n, *(size for size in self.sizes if size < n)]) for n in x.shape]
        starts = [self.pick([0, n - size, (n - size) // 3]) for n, size in zip(x.shape, sizes, strict=True)]
        value = x.value[tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))]

        def build(v):
            return vector.extract_strided_slice(tile(sizes, x.dtype), v, starts, sizes, [1] * len(sizes))

        self.add("slice", value, x.dtype, build, x)

    def loop(self, x):
        x = self.small(x)
        y, is_while, add = self.partner(x), self.pick([True, False]), BINARY[0][1 if x.is_float else 2]

        def build(a, b):
            if is_while:
                return mgpu.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[2], add(s[1], s[2])), (0, a, b))[2]
            return mgpu.fori(3, (a, b))(lambda _, s: (s[1], add(*s))).results[1]

        self.add("loop", 2 * x.value + 3 * y.value, x.dtype, build, x, y)

    def branch(self, x):
        y, taken, is_switch = self.partner(x), self.pick([0, 1]), self.pick([True, False])

        def build(a, b):
            position = mgpu.block_idx() + taken
            if not is_switch:
                return mgpu.if_else(position == 0, lambda: a, lambda: b)
            selector = position.astype(ir.IndexType.get())
            cases = {"cases": ir.DenseI64ArrayAttr.get([0])}
            switch = ir.Operation.create("scf.index_switch", [a.type], [selector], cases, regions=2)
            for region, result in zip(switch.regions, (b, a), strict=True):
                with ir.InsertionPoint(region.blocks.append()):
                    scf.yield_([result])
            return switch.results[0]

        self.add("branch", (x, y)[taken].value, x.dtype, build, x, y)

    def stash(self, x):
        """Returns a function that stores a tile like `x` in a new buffer, and returns that."""
        position = len(self.buffers)
        self.buffers.append(jax.ShapeDtypeStruct(x.shape, x.dtype))
        return lambda v: dialect.vector_store(v, self.smem[position]) or self.smem[position]

    def has_room(self):
        return len(self.buffers) < 8

    def through_shared_memory(self, x):
        if self.has_room():
            stash = self.stash(x)
            self.add("load", x.value, x.dtype, lambda v: dialect.vector_load(stash(v)), x)

    def wgmma(self, x):
        if not self.has_room() or 64 not in self.sizes:
            return
        k, n, half = self.pick([16, 32, 64]), self.pick([16, 32, 64]), self.pick(DTYPES[1:3])
        k = x.shape[1] if x.shape in ((64, 16), (64, 32), (64, 64)) else k
        a = self.as_type(self.small(x), half) if x.shape == (64, k) else self.partner(x, (64, k), half)
        b, total = self.partner(x, (k, n), half), self.partner(x, (64, n), DTYPES[0])
        stash_a, stash_b = self.stash(a) if self.pick([True, False]) else lambda v: v, self.stash(b)

        def build(lhs, rhs, initial):
            result = dialect.wgmma(initial, stash_a(lhs), stash_b(rhs))
            mgpu.wgmma_commit()
            mgpu.wgmma_wait()
            return result

        self.add("wgmma", total.value + a.value @ b.value, DTYPES[0], build, a, b, total)

    @property
    def results(self):
        used = {operand for node in self.nodes for operand in node.operands}
        return [node for node in self.nodes if node not in used]

    def kernel(self):
        results = self.results

        def body(ctx, refs, *rest):
            self.refs, self.smem, built = refs, rest[-1], {}
            for node in self.nodes:
                built[node] = node.build(*(built[operand] for operand in node.operands))
            for node, out in zip(results, rest, strict=False):
                dialect.vector_store(built[node], out)

        outputs = tuple(jax.ShapeDtypeStruct(node.shape, node.dtype) for node in results)
        semantics = mgpu.LoweringSemantics.Warpgroup
        return mgpu.as_gpu_kernel(
            body, (1, 1, 1), (128, 1, 1), (self.inputs,), outputs, self.buffers, thread_semantics=semantics
        )
