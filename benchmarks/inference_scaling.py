"""How layout inference's time grows with the number of ops. It needs no GPU."""

import gc
import time
import warnings

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, vector

import mgpu
from mgpu import dialect
from mgpu.dialect import inference

X = jax.ShapeDtypeStruct((64, 64), np.float32)
SCRATCH_BYTES, ROUNDS = 65536, 5
# Operands come from this many of the latest tiles, so that the graph is a tangle rather than a chain.
WINDOW = 8


class Measured(Exception):
    """Ends the trace, since lowering is not what is timed."""


def emit(ops, x, smem):
    rng, tiles, count = np.random.default_rng(0), [dialect.vector_load(x)], 1
    row = ir.VectorType.get((64,), ir.F32Type.get())

    def subtract_sums(a, b):
        sums = vector.multi_reduction(vector.CombiningKind.ADD, b, mgpu.c(0, row), [1])
        return arith.subf(a, dialect.broadcast_in_dim(a.type, sums, [0]))

    steps = [
        (1, arith.addf),
        (1, arith.mulf),
        (4, subtract_sums),
        (1, lambda a, b: vector.transpose(a.type, a, [1, 0])),
        (1, lambda a, b: dialect.layout_cast(a, mgpu.WGMMA_LAYOUT)),
        (2, lambda a, b: dialect.vector_store(a, smem) or dialect.vector_load(smem)),
        (3, lambda a, b: mgpu.fori(2, a)(lambda _, carry: arith.addf(carry, b)).result),
    ]
    while count < ops:
        size, step = steps[rng.integers(len(steps))]
        tiles.append(step(tiles[-1], tiles[-min(len(tiles), rng.integers(1, WINDOW + 1))]))
        count += size


def seconds(ops):
    def body(ctx, x, smem):
        emit(ops, x, smem)
        gc.collect()
        start = time.process_time()
        inference.pose(ctx.module.operation, SCRATCH_BYTES).solve()
        raise Measured(time.process_time() - start)

    try:
        mgpu.as_gpu_kernel(body, (1, 1, 1), (128, 1, 1), X, (), X, thread_semantics=mgpu.LoweringSemantics.Warpgroup)
    except Measured as measured:
        return measured.args[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore", dialect.LayoutConversionWarning)
    seconds(1000)  # Fills the caches of plans, which would flatter the ratio.
    small, large = np.median([(seconds(1000), seconds(10000)) for _ in range(ROUNDS)], axis=0)
    print(f"1,000 ops: {small:.3f} s; 10,000 ops: {large:.3f} s; {large / small:.1f}x (median of {ROUNDS} rounds)")
