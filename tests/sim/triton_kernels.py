"""Kernels in Triton, as an independent test of the simulator."""

import triton
import triton.language as tl


@triton.jit
def softmax(x, out, columns, BLOCK: tl.constexpr):
    at = tl.program_id(0) * columns + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < columns
    row = tl.load(x + at, inside, float("-inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights), inside)


@triton.jit
def layer_norm(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(x + at).to(tl.float32)
    centred = tile - tl.sum(tile, 1, keep_dims=True) / COLUMNS
    tl.store(out + at, centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / COLUMNS))


@triton.jit
def column_sums(x, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * COLUMNS + tl.arange(0, COLUMNS)
    tl.atomic_add(out + tl.arange(0, COLUMNS), tl.sum(tl.load(x + at), 0))


@triton.jit
def running_sum(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.cumsum(tl.load(x + at)))


@triton.jit
def sort_rows(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.sort(tl.load(x + at)))


@triton.jit
def matmul(a, b, c, N: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr, B_TRANSPOSED: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), c.dtype.element_ty)
    for start in range(0, N, DEPTH):
        k = start + tl.arange(0, DEPTH)
        right = tl.load(b + (columns * N + k[:, None] if B_TRANSPOSED else k[:, None] * N + columns))
        total = tl.dot(tl.load(a + rows * N + k[None, :]), right, total, out_dtype=c.dtype.element_ty)
    tl.store(c + rows * N + columns, total)


@triton.jit
def tma_matmul(a, b, c, N: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [N, N], [N, 1], [128, 64])
    right = tl.make_tensor_descriptor(b, [N, N], [N, 1], [64, 128])
    out = tl.make_tensor_descriptor(c, [N, N], [N, 1], [128, 128])
    row, column = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in range(0, N, 64):
        total = tl.dot(left.load([row, k]), right.load([k, column]), total)
    out.store([row, column], total)


@triton.jit
def attention(q, k, v, out, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)
    features = tl.arange(0, WIDTH)
    queries = tl.load(q + rows[:, None] * WIDTH + features)
    largest = tl.full((64,), float("-inf"), tl.float32)
    weight = tl.zeros((64,), tl.float32)
    total = tl.zeros((64, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * 64, 64):
        keys = start + tl.arange(0, 64)
        scores = tl.dot(queries, tl.load(k + keys * WIDTH + features[:, None])) / 8
        scores = tl.where(keys <= rows[:, None], scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - raised[:, None]), tl.exp(largest - raised)
        total = tl.dot(weights.to(tl.float16), tl.load(v + keys[:, None] * WIDTH + features), total * decay[:, None])
        largest, weight = raised, weight * decay + tl.sum(weights, 1)
    tl.store(out + rows[:, None] * WIDTH + features, total / weight[:, None])
