"""Kernels from nvcc and Triton are clean, and agree with NumPy and with a GPU."""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np
import pytest
from foreign_compilers import nvcc, triton_launch
from launches import Launch, driver

from mgpu.sim import TensorMap

CASES = {}


@dataclasses.dataclass
class Case:
    launch: Launch
    output: int  # Its index among the arrays.
    expected: np.ndarray
    tolerance: float = 0  # Against NumPy.
    exact_on_gpu: bool = True  # False if approximate instructions or the order of accumulation play a part.


def case(make):
    CASES[make.__name__] = make
    return make


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(*shape, below=100, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(0, below, shape).astype(dtype)


def classic(entry, args, grid, block, smem_bytes=0):
    return Launch(nvcc("classics.cu"), args, entry, grid, block, smem_bytes)


@case
def nvcc_tree_sum():
    x = normal(4, 512)
    return Case(classic("tree_sum", [x, np.zeros(4, "f")], (4,), (256,)), 1, x.sum(1), 1e-4)


@case
def nvcc_last_block_sum():
    x = integers(20, 32)
    return Case(classic("last_block_sum", [x, np.zeros(20, "i"), np.zeros(1, "i")], (20,), (32,)), 2, x.sum())


@case
def nvcc_chained_scan():
    x = integers(24 * 128)
    args = [x, np.zeros_like(x), np.zeros(24, "i"), np.zeros(24, "i")]
    return Case(classic("chained_scan", args, (24,), (128,)), 1, x.cumsum())


@case
def nvcc_locked_count():
    return Case(classic("locked_count", [np.zeros(1, "i"), np.zeros(1, "i")], (3,), (40,)), 1, 3 * sum(range(40)))


@case
def nvcc_histogram():
    x = integers(5000, below=256, dtype=np.uint8)
    return Case(classic("histogram", [x, np.zeros(256, "I"), np.int32(5000)], (4,), (256,)), 1, np.bincount(x))


@case
def nvcc_transpose():
    x = normal(64, 64)
    return Case(classic("transpose", [x, np.zeros_like(x), np.int32(64)], (2, 2), (32, 8)), 1, x.T)


@case
def nvcc_bitonic_sort():
    x = integers(256)
    return Case(classic("bitonic_sort", [x], (1,), (256,), 1024), 0, np.sort(x))


@case
def nvcc_votes():
    x = integers(2, 32)
    alike = (x[:, :, None] % 3 == x[:, None, :] % 3).sum(2)
    args = [x, np.zeros_like(x), np.zeros_like(x)]
    return Case(classic("compact", args, (1,), (64,)), 2, (x % 3 == 0).sum() + alike)


@case
def nvcc_calls():
    n = integers(48, below=11)
    called = np.where(n % 2, n * (n + 1) // 2, np.array([0, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55])[n])
    expected = called + np.array([2, 3, 5, 7, 11, 13, 17, 19])[n % 8] * n
    return Case(classic("calls", [n, np.zeros_like(n)], (1,), (48,)), 1, expected)


@case
def nvcc_library_math():
    x = 3 * normal(64, dtype=np.float64)
    x[::8] *= 40
    expected = np.sin(1e6 * x) + np.exp(x) + np.abs(x) ** 1.5 + np.vectorize(math.erf)(x) + np.arctan2(x, 2)
    return Case(classic("library_math", [x, np.zeros_like(x)], (1,), (64,)), 1, expected, 1e-13, False)


@case
def nvcc_wmma_matmul():
    a, b = (integers(48, 48, below=9, dtype=np.float16, seed=seed) for seed in range(2))
    launch = classic("wmma_matmul", [a, b, np.zeros((48, 48), "f"), np.int32(48)], (3, 3), (32,))
    return Case(launch, 2, a.astype("f") @ b.astype("f").T)


@case
def nvcc_async_pipeline():
    x = normal(5, 128)
    return Case(classic("pipelined_smooth", [x, np.zeros_like(x), np.int32(5)], (1,), (128,)), 1, x + np.roll(x, -1, 1))


@case
def nvcc_cluster_rotate():
    x = integers(2, 4, 64)
    return Case(classic("cluster_rotate", [x, np.zeros_like(x)], (8,), (64,)), 1, np.roll(x, -1, 1))


@case
def nvcc_cub_radix_sort():
    x = integers(512, below=2**31) - 2**30
    return Case(Launch(nvcc("libraries.cu"), [x], "radix_sort", block=(128,)), 0, np.sort(x))


@case
def nvcc_cub_scan_and_reduce():
    x = integers(97)
    return Case(Launch(nvcc("libraries.cu"), [x], "scan_and_reduce", block=(96,)), 0, [*x[:96].cumsum(), x[:96].sum()])


@case
def nvcc_cooperative_groups():
    x = integers(4, 2, 8)
    expected = np.stack([x[:, 0].sum(1, keepdims=True).repeat(8, 1), np.where(np.arange(8) % 2, 8, x[:, 1])], 1)
    return Case(Launch(nvcc("libraries.cu"), [x], "group_sums", block=(64,)), 0, expected)


@case
def nvcc_barrier_copy():
    x = integers(256)
    args = [x, np.zeros_like(x), np.zeros(1, "i")]
    return Case(Launch(nvcc("libraries.cu"), args, "barrier_copy", block=(256,)), 1, x[::-1])


@case
def nvcc_tma_wgmma_matmul():
    a, b = normal(384, 320, dtype=ml_dtypes.bfloat16), normal(256, 320, dtype=ml_dtypes.bfloat16, seed=1)
    args = [TensorMap(a, (128, 64), 128), TensorMap(b, (256, 64), 128), np.zeros((384, 256), "f")]
    args += [np.int32(size) for size in (384, 256, 320)]
    launch = Launch(nvcc("hopper_matmul.cu"), args, "hopper_matmul", (2,), (384,), 4 * 49152 + 64)
    return Case(launch, 2, a.astype("f") @ b.astype("f").T, 1e-4, False)


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@case
def triton_softmax():
    x = normal(3, 781)
    launch = triton_launch("softmax", [x, np.zeros_like(x), np.int32(781)], (3,), BLOCK=1024)
    return Case(launch, 1, softmax(x), 1e-6, False)


@case
def triton_layer_norm():
    x = normal(16, 512, dtype=ml_dtypes.bfloat16)
    launch = triton_launch("layer_norm", [x, np.zeros(x.shape, "f")], (4,), ROWS=4, COLUMNS=512)
    wide = x.astype("f")
    return Case(launch, 1, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True), 1e-5, False)


@case
def triton_column_sums():
    x = integers(128, 64)
    return Case(triton_launch("column_sums", [x, np.zeros(64, "i")], (4,), ROWS=32, COLUMNS=64), 1, x.sum(0))


@case
def triton_running_sum():
    x = normal(2, 2048)
    return Case(triton_launch("running_sum", [x, np.zeros_like(x)], (2,), BLOCK=2048), 1, x.cumsum(1), 1e-3)


@case
def triton_sort():
    x = normal(2, 256)
    return Case(triton_launch("sort_rows", [x, np.zeros_like(x)], (2,), BLOCK=256), 1, np.sort(x))


def triton_matmul(dtype, out_dtype, capability, transposed):
    # Small integers make every order of accumulation exact.
    a, b = ((integers(256, 256, below=5, seed=seed) - 2).astype(dtype) for seed in range(2))
    constants = {"N": 256, "TILE": 64, "DEPTH": 64, "B_TRANSPOSED": transposed}
    launch = triton_launch("matmul", [a, b, np.zeros(a.shape, out_dtype)], (4, 4), capability, **constants)
    return Case(launch, 2, a.astype("f") @ (b.T if transposed else b).astype("f"))


for name, arguments in {
    "wgmma_f16": (np.float16, "f", 90, False),
    "wgmma_tf32": (np.float32, "f", 90, True),
    "wgmma_fp8": (ml_dtypes.float8_e4m3fn, "f", 90, True),
    "wgmma_int8": (np.int8, "i", 90, True),
    "mma_bf16": (ml_dtypes.bfloat16, "f", 80, False),
    "mma_f16_sums": (np.float16, np.float16, 80, True),
    "mma_int8": (np.int8, "i", 80, True),
}.items():
    CASES[f"triton_{name}"] = functools.partial(triton_matmul, *arguments)


@case
def triton_tma_matmul():
    a, b = (normal(200, 200, dtype=np.float16, seed=seed) for seed in range(2))
    launch = triton_launch("tma_matmul", [a, b, np.zeros(a.shape, "f")], (2, 2), warps=8, N=200)
    return Case(launch, 2, a.astype("f") @ b.astype("f"), 1e-4, False)


@case
def triton_attention():
    q, k, v = (normal(256, 64, dtype=np.float16, seed=seed) for seed in range(3))
    launch = triton_launch("attention", [q, k, v, np.zeros(q.shape, "f")], (4,), LENGTH=256, WIDTH=64)
    scores = np.where(np.tri(256), q.astype("f") @ k.astype("f").T / 8, -np.inf)
    return Case(launch, 3, softmax(scores) @ v, 1e-3, False)


@pytest.mark.parametrize("name", CASES)
def test_is_clean_and_agrees_with_numpy(name):
    case = CASES[name]()
    result = case.launch.outputs(schedules=3)[case.output]
    np.testing.assert_allclose(result, case.expected, rtol=case.tolerance, atol=case.tolerance)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_gpu(name):
    driver()
    case = CASES[name]()
    tolerance = 0 if case.exact_on_gpu else case.tolerance
    simulated, real = case.launch.outputs()[case.output], case.launch.outputs_on_gpu()[case.output]
    np.testing.assert_allclose(simulated, real, rtol=tolerance, atol=tolerance)
