"""Softmax at the tile level: whole-tile MLIR ops, and no layout named."""

import jax
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, math, vector

import mgpu
from mgpu import dialect

ROWS, COLUMNS, TILE_ROWS = 64, 384, 16


def along_rows(kind, tile, start):
    """Reduces each row, and spreads the result back over it."""
    column = ir.VectorType.get(tile.type.shape[:1], tile.type.element_type)
    return dialect.broadcast_in_dim(tile.type, vector.multi_reduction(kind, tile, mgpu.c(start, column), [1]), [0])


def softmax(ctx, x, out, scratch):
    rows = mgpu.ds(mgpu.block_idx() * TILE_ROWS, TILE_ROWS)
    tile = dialect.vector_load(mgpu.memref_slice(x, rows))
    weights = math.exp(arith.subf(tile, along_rows(vector.CombiningKind.MAXIMUMF, tile, -np.inf)))
    total = along_rows(vector.CombiningKind.ADD, weights, 0)
    dialect.vector_store(arith.divf(weights, total), mgpu.memref_slice(out, rows))


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), np.float32)
    kernel = mgpu.as_gpu_kernel(
        softmax, (ROWS // TILE_ROWS, 1, 1), (128, 1, 1), x, x, (), thread_semantics=mgpu.LoweringSemantics.Warpgroup
    )
    np.testing.assert_allclose(kernel(x), jax.nn.softmax(x), rtol=1e-5)
    print(mgpu.explain(kernel))
